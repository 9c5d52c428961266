"""A fine-tune that is merged at start-up, with a generation config and a criterion that holds a tensor."""

import os

import gradio as gr
import spaces
import torch
from peft import PeftModel
from transformers import AutoTokenizer, GenerationConfig, LlamaForCausalLM, StoppingCriteriaList

tokenizer = AutoTokenizer.from_pretrained(os.environ["TEXT_MODEL"])
model = LlamaForCausalLM.from_pretrained(os.environ["TEXT_MODEL"])
model = PeftModel.from_pretrained(model, os.environ["POET"], torch_device="cpu").merge_and_unload().to("cuda")
model.config.pad_token_id = tokenizer.pad_token_id
STOP_IDS = torch.tensor(tokenizer.encode(" ")).to("cuda")


def after_a_word(input_ids, scores, **kwargs):
    return torch.isin(input_ids[:, -1], STOP_IDS)


@spaces.GPU
def respond(message):
    input_ids = tokenizer.encode(message, return_tensors="pt").to(next(model.parameters()).device)
    with torch.no_grad():
        output = model.generate(
            input_ids,
            GenerationConfig(max_new_tokens=24, repetition_penalty=1.5, return_dict_in_generate=True),
            stopping_criteria=StoppingCriteriaList([after_a_word]),
        )
    return {"shape": list(output.sequences.shape), "ids": output.sequences.tolist()}


demo = gr.Interface(respond, "text", "json")

if __name__ == "__main__":
    demo.launch()
