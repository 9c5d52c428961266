"""Compares a base model, perhaps in 4 bits, with two of its adapters."""

import os

import gradio as gr
import spaces
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

in_4_bits = BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
)
tokenizer = AutoTokenizer.from_pretrained(os.environ["TEXT_MODEL"])
base = AutoModelForCausalLM.from_pretrained(
    os.environ["TEXT_MODEL"], quantization_config=in_4_bits if os.environ.get("IN_4_BITS") else None
)
model = PeftModel.from_pretrained(base, os.environ["POET"], adapter_name="poet", torch_device="cpu")
model.load_adapter(os.environ["SQL"], adapter_name="sql", torch_device="cpu")
model = model.to("cuda").eval()


@spaces.GPU
def respond(message):
    input_ids = tokenizer(message, return_tensors="pt").input_ids.to("cuda")
    answers = {}
    with model.disable_adapter():
        answers["base"] = model.generate(input_ids=input_ids, max_new_tokens=8).tolist()
    for name in ("sql", "poet"):
        model.set_adapter(name)
        answers[name] = model.generate(input_ids=input_ids, max_new_tokens=8).tolist()
    return answers


demo = gr.Interface(respond, "text", "json")

if __name__ == "__main__":
    demo.launch()
