"""Two models answer one question at once. The variables LEFT_MODEL and RIGHT_MODEL choose others."""

import os
from collections.abc import Callable, Iterator

import gradio as gr

from lazyengine import LLM, SamplingParams, launch

NAMES = {
    "left": os.getenv("LEFT_MODEL") or "Qwen/Qwen3-4B-Instruct-2507",
    "right": os.getenv("RIGHT_MODEL") or "HuggingFaceTB/SmolLM2-1.7B-Instruct",
}
llms = {side: LLM(name) for side, name in NAMES.items()}


def answering(llm: LLM) -> Callable[[str], Iterator[str]]:
    def answer(question: str) -> Iterator[str]:
        text = ""
        for chunk in llm.stream([{"role": "user", "content": question}], SamplingParams(max_tokens=1024)):
            text += chunk.text
            yield text

    return answer


with gr.Blocks(title="Two models") as demo:
    question = gr.Textbox(label="Question", placeholder="Why is the sky blue?", submit_btn=True)
    with gr.Row():
        for side, llm in llms.items():
            box = gr.Textbox(label=NAMES[side], lines=16, interactive=False)
            # Each answer takes a lease of its own, which uploads only that model.
            question.submit(answering(llm), question, box, api_name=side)
demo.queue(max_size=128, default_concurrency_limit=16)  # on ZeroGPU both default to 1

if __name__ == "__main__":
    launch(list(llms.values()), demo)
