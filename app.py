"""A chat Space. Set MODEL_ID to a Hub id or a folder to choose the model."""

import os

import spaces  # noqa: F401 - on ZeroGPU it makes torch report the GPU
import torch

from lazyengine import LLM, chat_interface

# Unlike is_available(), device_count() starts no CUDA. ZeroGPU reports one device, and so does
# `lazyengine simulate`, which sets LAZYENGINE_DEVICE=cpu when there is none behind it.
HAS_GPU = os.getenv("LAZYENGINE_DEVICE") != "cpu" and torch.cuda.device_count() > 0
DEFAULT_MODEL = "Qwen/Qwen3-4B-Instruct-2507" if HAS_GPU else "HuggingFaceTB/SmolLM2-135M-Instruct"

llm = LLM(os.getenv("MODEL_ID") or DEFAULT_MODEL)

demo = chat_interface(
    llm,
    description="<center>Each answer borrows a GPU, and the chat's cache outlives the loan.</center>",
    lease_panel=True,
    examples=[
        "Explain in three sentences how a GPU differs from a CPU.",
        "Write a Python function that tests whether a number is prime.",
        "Suggest five names for a bakery by the sea.",
        "Write a haiku about waiting in a queue.",
    ],
)

if __name__ == "__main__":
    demo.launch()
