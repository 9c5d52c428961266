"""A Space for the browser tests: a chat, and two of the demos on pages of their own."""

import os
import runpy
import time
from pathlib import Path

import gradio as gr

from lazyengine import chat_interface
from lazyengine.core.scheduler import Scheduler

commit = Scheduler.commit
Scheduler.commit = lambda *given: (time.sleep(0.03), commit(*given))

demos = Path(os.environ["DEMOS"])
two_models = runpy.run_path(str(demos / "two_models" / "app.py"))
own_function = runpy.run_path(str(demos / "own_function" / "app.py"))
chat = chat_interface(
    two_models["llms"]["left"], lease_panel=True, examples=["Go on forever."], editable=True
)

with gr.Blocks(fill_height=True) as demo:
    chat.render()
with demo.route("two"):
    two_models["demo"].render()
with demo.route("own"):
    own_function["demo"].render()
demo.queue(max_size=128, default_concurrency_limit=16).launch()
