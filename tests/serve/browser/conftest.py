"""A browser, and chats that this process serves."""

import contextlib
import dataclasses
import time

import pytest
from playwright.sync_api import expect, sync_playwright

from lazyengine import LLM, StructuredOutputsParams, chat_interface
from lazyengine.core.scheduler import Scheduler
from tests.support.chat_page import CHROMIUM, visiting
from tests.support.parrot import save_parrot


@pytest.fixture(scope="module")
def visit():
    """Opens a URL as a new visitor."""
    expect.set_options(timeout=60_000)
    # The page asks for web fonts. No name resolves, so nothing leaves this machine.
    flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server", "--disable-gpu"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=flags)

        def open_page(url):
            permissions = ["clipboard-read", "clipboard-write"]
            page = browser.new_context(reduced_motion="reduce", permissions=permissions).new_page()
            page.set_default_timeout(60_000)
            page.goto(url)
            return page

        yield open_page


@pytest.fixture(scope="module")
def llms(tmp_path_factory):
    """Two models: "thinker" reasons, and "plain" is kept from that and has a temperature of its own.

    A step takes 50 ms. To "Say:" and a text, the thinker answers with that text, at full speed.
    """
    folders = [tmp_path_factory.mktemp(name, numbered=False) for name in ("thinker", "plain")]
    (folders[1] / "generation_config.json").write_text('{"temperature": 0.25}')
    templates = (None, "{{ '<|assistant|></think>\\n' }}")
    commit = Scheduler.commit
    step_s = 0

    def open_scripted(messages, params, *rest):
        nonlocal step_s
        step_s = 0.05
        if text := str(messages[-1]["content"]).partition("Say:")[2]:
            step_s = 0
            script = StructuredOutputsParams(choice=[text])
            params = dataclasses.replace(params, structured_outputs=script, thinking_token_budget=0)
        return open_plainly(messages, params, *rest)

    with contextlib.ExitStack() as stack:
        monkeypatch = stack.enter_context(pytest.MonkeyPatch.context())
        monkeypatch.setenv("LAZYENGINE_DEVICE", "cpu")
        monkeypatch.setattr(Scheduler, "commit", lambda *given: (time.sleep(step_s), commit(*given)))
        llms = [
            stack.enter_context(contextlib.closing(LLM(save_parrot(f), chat_template=t, lease="inline")))
            for f, t in zip(folders, templates, strict=True)
        ]
        open_plainly = llms[0]._client.open
        monkeypatch.setattr(llms[0]._client, "open", open_scripted)
        yield llms


@pytest.fixture(scope="module")
def local_chat(llms, visit):
    with visiting(chat_interface(llms, lease_panel=True, save_history=True), visit) as chat:
        yield chat


@pytest.fixture
def chat(local_chat):
    return local_chat.emptied()
