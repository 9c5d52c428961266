"""Chats and demos in the browser, in a Space under the simulator, with quota and leases."""

import os
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from lazyengine.testing import run_space
from tests.support.chat_page import FOREVER, NEEDS_CHROMIUM, NO_FIGURES, Chat
from tests.support.parrot import ANSWER
from tests.support.serving import ROOT
from tests.support.waiting import eventually

pytestmark = NEEDS_CHROMIUM

NO_QUOTA = "You have exceeded your ZeroGPU quota"


@pytest.fixture(scope="module")
def space(models):
    env = dict.fromkeys(("MODEL_ID", "LEFT_MODEL"), str(models / "parrot"))
    env |= {"RIGHT_MODEL": str(models / "twin"), "DEMOS": str(ROOT / "spaces_demo")}
    env |= {"LAZYENGINE_DEVICE": "cpu", "PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "kernels")))}
    with run_space(Path(__file__).with_name("space.py"), env=env, slots=2) as space:
        yield space


@pytest.fixture(scope="module")
def space_page(space, visit):
    with visit(space.url).context as context:
        yield context.pages[0]


@pytest.fixture
def hosted(space, space_page):
    space.configure(quota=None)
    return Chat(space_page).emptied()


@pytest.fixture
def leases(space):
    """The outcomes of this test's leases."""
    before = len(space.leases())
    return lambda: [lease.outcome for lease in space.leases()[before:]]


def test_a_refused_retry_message_or_edit_loses_nothing(hosted, space, leases):
    hosted.figures_for("A List<int>")
    space.configure(quota=0)
    hosted.press("Retry")
    expect(hosted.reason).to_contain_text(NO_QUOTA)
    expect(hosted.answer).to_contain_text(ANSWER)
    expect(hosted.panel).to_contain_text(NO_FIGURES)

    with hosted.page.expect_request("**/queue/join*"):
        hosted.send("Still there?")
    expect(hosted.box).to_be_editable()
    expect(hosted.box).to_have_value("Still there?")
    expect(hosted.reason).to_contain_text(NO_QUOTA)

    def edit(text):
        hosted.press("Edit")
        expect(hosted.messages.locator("textarea")).to_have_value("A List<int>")
        hosted.messages.locator("textarea").fill(text)
        hosted.messages.get_by_role("button", name="Submit").click()

    edit("An edit")
    expect(hosted.box).to_have_value("An edit\nStill there?")
    expect(hosted.questions).to_have_text(["A List<int>"])
    expect(hosted.answer).to_contain_text(ANSWER)
    assert leases() == ["done"]

    space.configure(quota=None)
    hosted.press("Retry")
    expect(hosted.panel).to_contain_text("Last answer")
    expect(hosted.messages.get_by_text(ANSWER)).to_have_count(1)
    edit("Another edit")
    eventually(lambda: leases() == ["done"] * 3)
    expect(hosted.box).to_be_editable()
    expect(hosted.questions).to_have_text(["Another edit"])
    expect(hosted.box).to_have_value("An edit\nStill there?")


def test_an_example_locks_the_box_and_clear_cancels_its_lease(hosted, leases):
    hosted.box.fill("A draft")
    hosted.page.get_by_text(FOREVER).click()
    expect(hosted.answer).to_contain_text("On and on and on")
    expect(hosted.box).to_be_disabled()
    assert leases() == [None]
    hosted.press("Clear")
    eventually(lambda: leases() == ["done"], 20)
    expect(hosted.box).to_be_editable()
    expect(hosted.box).to_have_value("A draft")
    expect(hosted.questions).to_have_count(0)
    expect(hosted.panel).to_contain_text(NO_FIGURES)
    hosted.ask("Hi")
    expect(hosted.questions).to_have_text(["Hi"])
    assert len(leases()) == 2


def test_two_models_answer_the_submitted_question_at_once_and_stop(space, space_page, leases):
    space.configure(quota=None)
    space_page.goto(f"{space.url}/two")
    question = space_page.get_by_label("Question")
    sides = [space_page.get_by_label(name) for name in ("parrot", "twin")]
    question.fill("  ")
    question.press("Enter")
    expect(space_page.get_by_text("Type a question first.")).to_be_visible()
    question.fill(FOREVER)
    question.press("Enter")
    expect(sides[0]).to_have_value(re.compile("On and on"))
    question.fill("Not sent")
    expect(sides[1]).to_have_value(re.compile("On and on"))
    assert leases() == [None, None]
    space_page.locator(".stop-button").click()
    eventually(lambda: leases() == ["done", "done"], 20)
    expect(question).to_have_value("Not sent")


def test_own_function_spends_no_lease_on_an_empty_topic(space, space_page, leases):
    space.configure(quota=None)
    space_page.goto(f"{space.url}/own")
    space_page.get_by_role("button", name="Submit").click()
    expect(space_page.get_by_text("Type a topic first.")).to_be_visible()
    space_page.get_by_label("Topic").fill("Lighthouses")
    space_page.get_by_role("button", name="Submit").click()
    expect(space_page.get_by_label("Paragraph")).to_have_value(ANSWER)
    assert len(leases()) == 1
