"""A pipeline that is given a model's name, and then a chat and a batch of texts."""

import os

import gradio as gr
import spaces
from transformers import pipeline

pipe = pipeline("text-generation", model=os.environ["TEXT_MODEL"], device="cpu", do_sample=False)


@spaces.GPU
def respond(message):
    chat = pipe([{"role": "user", "content": message}], max_new_tokens=10)
    texts = pipe(message.split(), batch_size=2, max_new_tokens=6, return_full_text=False)
    return {"chat": chat, "texts": texts}


demo = gr.Interface(respond, "text", "json")

if __name__ == "__main__":
    demo.launch()
