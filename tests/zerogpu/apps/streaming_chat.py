"""A chat that streams from a thread, and raises a flag once it has heard enough."""

import os
from threading import Event, Thread

import gradio as gr
import spaces
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    StoppingCriteria,
    StoppingCriteriaList,
    TextIteratorStreamer,
)

tokenizer = AutoTokenizer.from_pretrained(os.environ["TEXT_MODEL"])
model = AutoModelForCausalLM.from_pretrained(
    os.environ["TEXT_MODEL"], torch_dtype=torch.float32, attn_implementation="sdpa"
).to("cuda")
model.eval()


class StopOnFlag(StoppingCriteria):
    def __init__(self):
        self.flag = Event()
        self.has_stopped = False

    def __call__(self, input_ids, scores, **kwargs):
        self.has_stopped = self.flag.is_set()
        return self.has_stopped


@spaces.GPU(duration=60)
def respond(message):
    conversation = [{"role": "user", "content": message}]
    inputs = tokenizer.apply_chat_template(conversation, add_generation_prompt=True, return_tensors="pt")
    streamer = TextIteratorStreamer(tokenizer, timeout=60, skip_prompt=True, skip_special_tokens=True)
    stop = StopOnFlag()
    settings = {"min_new_tokens": 1900, "max_new_tokens": 1900, "repetition_penalty": 3.0}
    arguments = dict(
        inputs.to(model.device), streamer=streamer, stopping_criteria=StoppingCriteriaList([stop])
    )
    thread = Thread(target=model.generate, kwargs=arguments | settings)
    thread.start()
    text = ""
    for piece in streamer:
        text += piece
        yield text
        if len(text.split()) >= 2:
            stop.flag.set()
            break
    thread.join()
    yield f"{text} [{'stopped' if stop.has_stopped else 'complete'}]"


demo = gr.Interface(respond, "text", "text")

if __name__ == "__main__":
    demo.launch()
