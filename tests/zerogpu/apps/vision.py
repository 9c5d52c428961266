"""Asks a vision model about two pictures, through its processor."""

import os

import gradio as gr
import spaces
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

processor = AutoProcessor.from_pretrained(os.environ["VISION_MODEL"])
model = AutoModelForImageTextToText.from_pretrained(os.environ["VISION_MODEL"], _attn_implementation="eager")
model.to("cuda")


@spaces.GPU
def respond(message):
    pictures = [Image.radial_gradient("L").convert("RGB"), Image.new("RGB", (60, 20), "red")]
    content = [
        *({"type": "image", "image": picture} for picture in pictures),
        {"type": "text", "text": message},
    ]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    ).to(model.device, dtype=model.dtype)
    ids = model.generate(**inputs, do_sample=False, max_new_tokens=8)
    return {"shape": list(ids.shape), "ids": ids.tolist()}


demo = gr.Interface(respond, "text", "json")

if __name__ == "__main__":
    demo.launch()
