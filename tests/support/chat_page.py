"""The chat page, as a visitor uses it in a real Chromium, which is found on PATH or named by CHROMIUM."""

import contextlib
import os
import re
import shutil

import pytest
from playwright.sync_api import expect

CHROMIUM = os.getenv("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
NEEDS_CHROMIUM = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium: apt-get install chromium")

FOREVER = "Go on forever."
NO_FIGURES = "After each answer"


class Chat:
    def __init__(self, page):
        self.page = page
        self.panel = page.locator("#lease-panel .lease")
        self.messages = page.get_by_role("log")
        self.questions = page.get_by_test_id("user")
        self.answers = page.get_by_test_id("bot")
        self.answer = self.answers.last
        self.box = page.get_by_test_id("textbox").first
        self.reason = page.locator(".chat-reason")
        self.progress = page.locator(".chat-progress")
        self.stop = page.locator(".stop-button")

    def press(self, name):
        self.page.get_by_role("button", name=re.compile(rf"(^|icon ){name}$")).last.click()

    def send(self, message):
        expect(self.box).to_be_editable()
        self.box.fill(message)
        self.box.press("Enter")

    def ask(self, message):
        """Waits for the whole answer."""
        asked = self.questions.count()
        self.send(message)
        expect(self.questions).to_have_count(asked + 1)
        expect(self.box).to_be_editable()

    def choose(self, model):
        self.page.get_by_label("Model", exact=True).click()
        self.page.get_by_role("option", name=model).click()

    def start_endless_answer(self):
        self.send(FOREVER)
        expect(self.answer).to_contain_text("On and on and on")

    def figures_for(self, message):
        before = self.panel.text_content()
        self.ask(message)
        expect(self.panel).not_to_have_text(before)
        return self.panel.inner_text()

    def setting(self, label):
        field = self.page.get_by_label(f"number input for {label}")
        if not field.is_visible():
            self.page.locator(".label-wrap").click()
            # Gradio writes a control's value again in the frame after it has drawn it. No hand is so quick.
            field.wait_for()
            self.page.evaluate(
                "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"
            )
        return field

    def emptied(self):
        if self.questions.count():
            self.press("Clear")
        expect(self.questions).to_have_count(0)
        expect(self.box).to_be_editable()
        expect(self.panel).to_contain_text(NO_FIGURES)
        self.box.fill("")
        return self


@contextlib.contextmanager
def visiting(demo, visit):
    url = demo.launch(server_name="127.0.0.1", prevent_thread_lock=True, quiet=True, ssr_mode=False)[1]
    try:
        with visit(url).context as context:
            yield Chat(context.pages[0])
    finally:
        demo.close(verbose=False)
