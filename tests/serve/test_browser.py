"""The chat page in a real Chromium, which is found on PATH or named by CHROMIUM."""

import contextlib
import os
import re
import shutil
import time

import pytest

from lazyengine import LLM, chat_interface
from lazyengine.core.scheduler import Scheduler
from tests.support.parrot import ANSWER, MARKUP, REASONING, save_parrot

CHROMIUM = os.getenv("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium: apt-get install chromium")


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """Two models: "thinker" reasons, and "plain" is kept from that and has a temperature of its own."""
    folders = [tmp_path_factory.mktemp(name, numbered=False) for name in ("thinker", "plain")]
    (folders[1] / "generation_config.json").write_text('{"temperature": 0.25}')
    with contextlib.ExitStack() as stack:
        monkeypatch, commit = stack.enter_context(pytest.MonkeyPatch.context()), Scheduler.commit
        monkeypatch.setenv("LAZYENGINE_DEVICE", "cpu")
        monkeypatch.setattr(Scheduler, "commit", lambda *given: (time.sleep(0.05), commit(*given)))
        templates = (None, "{{ '<|assistant|></think>\\n' }}")
        llms = [LLM(save_parrot(f), chat_template=t) for f, t in zip(folders, templates, strict=True)]
        for llm in llms:
            stack.callback(llm.close)
        demo = chat_interface(llms, lease_panel=True, save_history=True)
        stack.callback(demo.close, verbose=False)
        yield demo.launch(server_name="127.0.0.1", prevent_thread_lock=True, quiet=True, ssr_mode=False)[1]


class Chat:
    def __init__(self, page, expect):
        self.page, self.expect = page, expect
        self.panel = page.locator("#lease-panel")
        self.messages = page.get_by_role("log")
        self.answer = page.get_by_test_id("bot").last
        self.box = page.get_by_test_id("textbox").first

    def send(self, message):
        self.expect(self.box).to_be_editable()
        self.box.fill(message)
        self.box.press("Enter")

    def ask(self, message):
        """Returns the panel's text once that has changed, and the page has come to rest."""
        before = self.panel.text_content()
        self.send(message)
        self.expect(self.panel).not_to_have_text(before)
        self.expect(self.box).to_be_editable()
        return self.panel.inner_text()


@pytest.fixture(scope="module")
def chat(url):
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    # The page asks for web fonts. No name resolves, so nothing leaves this machine.
    flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server", "--disable-gpu"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=flags).new_page(
            reduced_motion="reduce"
        )
        page.set_default_timeout(60_000)
        page.goto(url)
        yield Chat(page, expect)


def test_two_turns_a_stop_and_the_panel(chat):
    expect = chat.expect
    first = chat.ask("Hi, and some more words to fill a block or two of the cache.")
    expect(chat.answer).to_contain_text(ANSWER)
    expect(chat.messages.get_by_text(REASONING)).to_be_hidden()
    chat.messages.get_by_text("Reasoning").click()
    expect(chat.messages.get_by_text(REASONING)).to_be_visible()
    assert re.search(r"11 tokens, cold lease\s+[\d.]+ tokens/s\s+0 of \d+ prompt tokens reused", first)
    assert float(re.search(r"([\d.]+) GPU-seconds", first)[1]) >= 0.5  # 11 steps of 50 ms
    assert re.findall(r"([a-z]+) [\d.]+ m?s\b", first) == [
        "attach",
        "upload",
        "restore",
        "prefill",
        "decode",
        "save",
    ]
    expect(chat.panel.get_by_title("decode")).to_be_visible()

    second = chat.ask("Again.")
    expect(chat.messages.get_by_text(ANSWER)).to_have_count(2)
    assert int(re.search(r"warm lease.*?(\d+) of", second, re.DOTALL)[1]) > 0

    chat.send("Go on forever.")
    expect(chat.answer).to_contain_text("On and on and on")
    chat.page.locator(".stop-button").click()
    expect(chat.panel).to_contain_text(re.compile(r"Stopped: \d+ tokens.*GPU-seconds"))
    assert "Last answer" in chat.ask("Thanks.")
    expect(chat.messages).to_contain_text("On and on and on")


def test_nobodys_html_is_run_not_even_in_a_reopened_chat(chat):
    def check():
        chat.messages.get_by_text("Reasoning").click()
        chat.expect(chat.messages.get_by_text(MARKUP.partition(" [link]")[0])).to_have_count(3)
        chat.expect(chat.messages.locator("img, script, form, input, a[href^=javascript]")).to_have_count(0)
        assert chat.page.evaluate("window.ran") is None

    def new_chat():
        chat.page.get_by_role("button", name="New chat").click()
        chat.expect(chat.page.get_by_test_id("bot")).to_have_count(0)

    new_chat()
    chat.ask(MARKUP)
    check()
    saved = chat.page.locator("td", has_text='<img src="x"')
    chat.expect(saved).to_be_visible()
    new_chat()
    saved.click()
    check()


def test_the_picker_changes_the_model_and_its_settings(chat):
    chat.page.get_by_label("Model").click()
    chat.page.get_by_role("option", name="plain").click()
    chat.page.get_by_text("Settings").first.click()
    chat.expect(chat.page.get_by_label("number input for Temperature")).to_have_value("0.25")
    assert "3 tokens, cold lease" in chat.ask("Hi")
    chat.expect(chat.answer).to_have_text(ANSWER)
