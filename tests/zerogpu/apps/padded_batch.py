"""Continues each word of a message, in one padded batch whose rows end at different lengths."""

import os

import gradio as gr
import spaces
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(os.environ["TEXT_MODEL"], padding_side="left")
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained(os.environ["TEXT_MODEL"], dtype="auto", low_cpu_mem_usage=True)
model = model.cuda()


@spaces.GPU
@torch.inference_mode()
def respond(message):
    inputs = tokenizer(message.split(), padding=True, return_tensors="pt").to("cuda")
    ends = [tokenizer.eos_token_id, *tokenizer.encode("aeiou")]
    ids = model.generate(**inputs, max_new_tokens=16, eos_token_id=ends, pad_token_id=tokenizer.pad_token_id)
    return {"shape": list(ids.shape), "ids": ids.tolist()}


demo = gr.Interface(respond, "text", "json")

if __name__ == "__main__":
    demo.launch()
