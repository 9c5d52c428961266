"""An older style of app, on a model outside the native families, which it moves inside the function."""

import os

import gradio as gr
import spaces
from transformers import AutoTokenizer, GPT2LMHeadModel, set_seed

tokenizer = AutoTokenizer.from_pretrained(os.environ["GPT2_MODEL"])
model = GPT2LMHeadModel.from_pretrained(os.environ["GPT2_MODEL"], pad_token_id=tokenizer.eos_token_id)


@spaces.GPU
def respond(message):
    set_seed(42)
    model.to("cuda")
    input_ids = tokenizer.encode(message, return_tensors="pt").cuda()
    ids = model.generate(input_ids, max_length=40, no_repeat_ngram_size=2, early_stopping=True).cpu()
    return {"shape": list(ids.shape), "ids": ids.tolist()}


demo = gr.Interface(respond, "text", "json")

if __name__ == "__main__":
    demo.launch()
