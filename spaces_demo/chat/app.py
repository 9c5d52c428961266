"""A chat, OpenAI's API and an MCP tool. The variable MODEL_ID chooses another model."""

import os

from lazyengine import LLM, chat_interface, launch

llm = LLM(os.getenv("MODEL_ID") or "Qwen/Qwen3-4B-Instruct-2507")

demo = chat_interface(
    llm,
    lease_panel=True,
    examples=["Why is the sky blue?", "Write a Python function that merges two sorted lists."],
)

if __name__ == "__main__":
    launch(llm, demo)
