"""Two models answer one question at once. The variables LEFT_MODEL and RIGHT_MODEL choose others."""

import contextlib
import os
from collections.abc import Callable, Iterator

import gradio as gr

from lazyengine import LLM, InvalidRequest, LeaseLost, SamplingParams, launch

NAMES = {
    "left": os.getenv("LEFT_MODEL") or "Qwen/Qwen3-4B-Instruct-2507",
    "right": os.getenv("RIGHT_MODEL") or "HuggingFaceTB/SmolLM2-1.7B-Instruct",
}
PARAMS = SamplingParams(max_tokens=1024)
llms = {side: LLM(name) for side, name in NAMES.items()}


def answering(llm: LLM) -> Callable[[str, gr.Request], Iterator[str]]:
    def answer(question: str, request: gr.Request) -> Iterator[str]:
        conversation = [{"role": "user", "content": question}]
        reasoning = text = ""
        try:
            chunks = llm.stream(conversation, PARAMS, cache_salt=request.session_hash)
            with contextlib.closing(chunks):  # Stop closes this generator, and that gives the GPU back
                for chunk in chunks:
                    reasoning += chunk.reasoning
                    text += chunk.text
                    yield text or reasoning
                    if chunk.output and chunk.output.outputs[0].finish_reason == "length":
                        gr.Warning("An answer was cut off at its limit.")
        except InvalidRequest as error:  # whose own words are for the author
            raise gr.Error("This model cannot take that question. Shorten it.") from error
        except LeaseLost:
            gr.Warning("The GPU was lost before the end of an answer. Try again.")

    return answer


with gr.Blocks(title="Two models") as demo:
    question = gr.Textbox(
        label="Question", placeholder="Why is the sky blue?", submit_btn=True, stop_btn=True
    )
    # Both models read this copy, so what is typed later changes nothing.
    submitted = gr.Textbox(label="Question", visible=False)
    asking = question.submit(
        lambda text: text,
        question,
        submitted,
        validator=lambda text: gr.validate(bool(text and text.strip()), "Type a question first."),
        api_visibility="undocumented",
    )
    answers = []
    with gr.Row():
        for side, llm in llms.items():
            box = gr.Textbox(label=NAMES[side], lines=16, interactive=False)
            # Each answer takes a lease of its own, which uploads only that model.
            event = asking.success(answering(llm), submitted, box, api_name=side, trigger_mode="always_last")
            answers.append(event)
    question.stop(None, cancels=answers)
demo.queue(max_size=128, default_concurrency_limit=16)  # on ZeroGPU both default to 1

if __name__ == "__main__":
    launch(list(llms.values()), demo)
