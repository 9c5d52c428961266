"""A Space as people write them, which knows nothing of lazyengine."""

import subprocess
import time
from pathlib import Path

import gradio as gr
import spaces
import torch

assert Path("foreign_space.py").exists(), "a Space runs in its own folder"

model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.constant_(model.weight, 2)
model.to("cuda")
sidecar = subprocess.Popen(["sleep", "600"])


@spaces.GPU(duration=20)
def double(x: float) -> float:
    return model(torch.tensor([float(x)]).to("cuda")).item()


@spaces.GPU(duration=20)
def hang() -> str:
    time.sleep(600)
    return "woke"


with gr.Blocks() as demo:
    gr.api(double)
    gr.api(hang)

if __name__ == "__main__":
    # Not the loopback address that the simulator serves on, so the tests can see it overruled.
    demo.launch(server_name="127.0.0.2")
