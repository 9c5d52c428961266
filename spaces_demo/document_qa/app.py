"""Answers from a visitor's documents. The variables MODEL_ID, EMBEDDER_ID and RERANKER_ID choose models."""

import contextlib
import os
import textwrap
from collections.abc import Iterator

import gradio as gr
import numpy as np

from lazyengine import LLM, LeaseLost, SamplingParams, launch

MAX_CHARACTERS = 500_000
MAX_PASSAGES = 8_000
MAX_QUESTION_CHARACTERS = 2_000
PASSAGE_CHARACTERS = 600
CANDIDATES, SOURCES = 20, 4
INSTRUCTION = "Answer from the numbered passages alone, and cite their numbers. Say so if they do not tell."

llm = LLM(os.getenv("MODEL_ID") or "Qwen/Qwen3-4B-Instruct-2507")
embedder = LLM(os.getenv("EMBEDDER_ID") or "sentence-transformers/all-MiniLM-L6-v2")
reranker = LLM(os.getenv("RERANKER_ID") or "cross-encoder/ms-marco-MiniLM-L6-v2")


def split(documents: str) -> list[str]:
    """A blank line always ends a passage."""
    paragraphs = "\n".join(line.strip() for line in documents.splitlines()).split("\n\n")
    passages = (part for each in paragraphs for part in textwrap.wrap(each.strip(), PASSAGE_CHARACTERS))
    return list(dict.fromkeys(passages))


def embed(texts: list[str], prompt_name: str) -> np.ndarray:
    outputs = embedder.embed(texts, prompt_name=prompt_name, truncate_prompt_tokens=-1, use_tqdm=False)
    return np.array([output.outputs.embedding for output in outputs], np.float32)


def find(question: str, passages: list[str], index: dict[str, np.ndarray]) -> list[str]:
    """``index`` keeps the visitor's vectors, so that a passage is embedded only once."""
    for gone in index.keys() - set(passages):
        del index[gone]
    new = [passage for passage in passages if passage not in index]
    index.update(zip(new, embed(new, "document"), strict=True))
    likeness = np.stack([index[passage] for passage in passages]) @ embed([question], "query")[0]
    candidates = [passages[number] for number in np.argsort(-likeness)[:CANDIDATES]]
    ranked = reranker.score(question, candidates, truncate_prompt_tokens=-1, use_tqdm=False)
    return [candidates[number] for number in np.argsort([-each.outputs.score for each in ranked])[:SOURCES]]


def answer(
    documents: str, question: str, index: dict[str, np.ndarray], request: gr.Request
) -> Iterator[tuple[str, str]]:
    if len(documents or "") > MAX_CHARACTERS:
        raise gr.Error(
            f"The documents are over {MAX_CHARACTERS:,} characters. Leave some out.", print_exception=False
        )
    if len(question or "") > MAX_QUESTION_CHARACTERS:
        raise gr.Error(
            f"The question is over {MAX_QUESTION_CHARACTERS:,} characters. Shorten it.", print_exception=False
        )
    if not (passages := split(documents or "")) or not (question or "").strip():
        raise gr.Error("Paste some documents and type a question first.", print_exception=False)
    if len(passages) > MAX_PASSAGES:
        raise gr.Error(
            f"The documents have over {MAX_PASSAGES:,} paragraphs. Leave some out.", print_exception=False
        )
    text = ""
    yield text, ""
    try:
        with llm.lease():
            found = find(question, passages, index)
            sources = "\n\n".join(f"[{number}] {passage}" for number, passage in enumerate(found, 1))
            chunks = llm.stream(
                [
                    {"role": "system", "content": INSTRUCTION},
                    {"role": "user", "content": f"{sources}\n\n{question}"},
                ],
                SamplingParams(max_tokens=1024),
                cache_salt=request.session_hash,
            )
            with contextlib.closing(chunks):  # Stop closes this generator, and that gives the GPU back
                for chunk in chunks:
                    text += chunk.text
                    yield text, sources
                    if chunk.output and chunk.output.outputs[0].finish_reason == "length":
                        gr.Warning("The answer was cut off at its limit.")
    except LeaseLost:
        gr.Warning("The GPU was lost before the end of the answer. Try again.")


with gr.Blocks(title="Ask your documents") as demo:
    gr.Markdown("# Ask your documents")
    index = gr.State({})
    with gr.Row():
        documents = gr.Textbox(label="Documents", placeholder="Paste any text", lines=24, max_lines=24)
        with gr.Column():
            question = gr.Textbox(label="Question", submit_btn=True, stop_btn=True)
            result = gr.Textbox(label="Answer", lines=6, interactive=False, buttons=["copy"])
            shown = gr.Textbox(label="Sources", lines=11, max_lines=11, interactive=False, autoscroll=False)
    answering = question.submit(answer, [documents, question, index], [result, shown], api_name="answer")
    question.stop(None, cancels=answering)
demo.queue(max_size=128, default_concurrency_limit=16)  # on ZeroGPU both default to 1

if __name__ == "__main__":
    launch([llm, embedder, reranker], demo)
