"""Sending, stopping, reloading and choosing a model, in the browser."""

import contextlib
import re
import shutil
import threading

import gradio as gr
from PIL import Image
from playwright.sync_api import expect

from lazyengine import SamplingParams, chat_interface
from tests.support.chat_page import FOREVER, NEEDS_CHROMIUM, NO_FIGURES, Chat, visiting
from tests.support.parrot import ANSWER, REASONING
from tests.support.small_host import SmallHost
from tests.support.waiting import eventually

pytestmark = NEEDS_CHROMIUM


def test_two_turns_a_stop_and_the_panel(chat):
    first = chat.figures_for("Hi, and some more words to fill a block or two of the cache.")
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

    second = chat.figures_for("Again.")
    expect(chat.messages.get_by_text(ANSWER)).to_have_count(2)
    assert int(re.search(r"warm lease.*?(\d+) of", second, re.DOTALL)[1]) > 0

    chat.start_endless_answer()
    chat.stop.click()
    expect(chat.panel).to_contain_text(re.compile(r"Stopped: \d+ tokens.*GPU-seconds"))
    assert "Last answer" in chat.figures_for("Thanks.")
    expect(chat.messages).to_contain_text("On and on and on")


def test_the_box_has_the_focus_after_an_answer(chat):
    chat.ask("Hi")
    expect(chat.box).to_be_focused()
    chat.page.keyboard.type("More")
    expect(chat.box).to_have_value("More")


def test_a_double_click_on_send_asks_once_and_stops_nothing(chat):
    chat.box.fill("Hi")
    chat.page.locator(".submit-button").dblclick(delay=30)
    expect(chat.panel).to_contain_text("Last answer: 11 tokens")
    expect(chat.questions).to_have_text(["Hi"])


def test_spaces_alone_stay_in_the_box_with_a_reason(chat):
    chat.figures_for("Hi")
    chat.send("   ")
    expect(chat.reason).to_have_text("The message is empty. Type something first.")
    expect(chat.box).to_have_value("   ")
    expect(chat.questions).to_have_text(["Hi"])
    expect(chat.panel).to_contain_text(NO_FIGURES)
    chat.ask("Bye")
    expect(chat.questions).to_have_text(["Hi", "Bye"])
    expect(chat.reason).to_have_count(0)


def test_undo_and_clear_reset_the_panel_and_lose_no_draft(chat):
    chat.figures_for("Hi")
    chat.figures_for("A List<String>")
    chat.box.fill("A draft")
    chat.press("Undo")
    expect(chat.box).to_have_value("A List<String>\nA draft")
    expect(chat.questions).to_have_text(["Hi"])
    expect(chat.panel).to_contain_text(NO_FIGURES)
    assert "Last answer" in chat.figures_for("Again")
    chat.press("Clear")
    expect(chat.panel).to_contain_text(NO_FIGURES)


def test_a_request_that_fails_gives_the_text_back_and_leaves_the_chat_in_view(chat):
    chat.ask("Hi")
    chat.page.route("**/queue/join*", lambda route: route.fulfill(status=503, json={}), times=1)
    chat.send("Anyone?")
    expect(chat.reason).to_contain_text("could not be sent")
    expect(chat.box).to_have_value("Anyone?")
    expect(chat.page.locator(".lazyengine-chat").get_by_text("Error")).to_be_hidden()
    chat.ask("Anyone?")
    expect(chat.questions).to_have_text(["Hi", "Anyone?"])


def test_stop_before_the_first_token_keeps_the_answer_that_was_to_be_replaced(chat, llms, monkeypatch):
    chat.ask("Hi")
    granted, open_at_once = threading.Event(), llms[0]._client.open
    monkeypatch.setattr(llms[0]._client, "open", lambda *given: granted.wait(60) and open_at_once(*given))
    chat.press("Retry")
    expect(chat.answers).to_have_count(0)
    chat.stop.click()
    expect(chat.answer).to_contain_text(ANSWER)
    expect(chat.reason).to_have_count(0)
    granted.set()
    chat.start_endless_answer()
    expect(chat.box).to_be_disabled()
    chat.press("New chat")
    expect(chat.box).to_be_editable()
    expect(chat.questions).to_have_count(0)
    chat.page.locator("td").first.click()
    expect(chat.questions).to_have_text(["Hi", FOREVER])


def test_a_reload_keeps_the_chat_the_draft_and_the_settings_in_that_tab(chat):
    chat.ask("Keep a List<String>")
    chat.setting("Top-k").fill("7")
    chat.box.fill("A draft")
    chat.page.reload()
    expect(chat.box).to_have_value("A draft")
    expect(chat.questions).to_have_text(["Keep a List<String>"])
    expect(chat.setting("Top-k")).to_have_value("7")
    chat.setting("Top-k").fill("0")
    chat.ask("Go on")
    expect(chat.messages.get_by_text(ANSWER)).to_have_count(2)
    saved = chat.page.locator("td", has_text="Keep a List<String>")
    expect(saved).to_have_count(1)
    with chat.page.context.new_page() as other_tab:
        other_tab.goto(chat.page.url)
        expect(other_tab.locator("td", has_text="Keep a List<String>")).to_have_count(1)
        expect(Chat(other_tab).questions).to_have_count(0)
    chat.press("Clear")
    expect(saved).to_have_count(0)


def test_a_message_that_is_sent_without_a_network_comes_back_with_the_chat(chat):
    chat.ask("Hi")
    with chat.page.expect_event("load"):  # Gradio reloads the page once it has reconnected
        chat.page.context.set_offline(True)
        chat.send("Anyone?")
        try:
            expect(chat.page.get_by_text("Connection to the server was lost")).to_be_visible()
        finally:
            chat.page.context.set_offline(False)
    expect(chat.questions).to_have_text(["Hi"])
    expect(chat.box).to_have_value("Anyone?")
    expect(chat.box).to_be_editable()


def test_a_reload_during_an_answer_keeps_its_text_and_says_so(chat):
    chat.start_endless_answer()
    chat.page.reload()
    expect(chat.reason).to_contain_text("interrupted")
    expect(chat.answer).to_contain_text("On and on and on")
    expect(chat.box).to_be_editable()
    expect(chat.box).to_have_value("")


def test_the_picker_changes_the_model_and_its_settings_but_not_max_tokens(chat):
    chat.setting("Max tokens").fill("1")
    chat.choose("plain")
    expect(chat.setting("Temperature")).to_have_value("0.25")
    expect(chat.setting("Max tokens")).to_have_value("1")
    chat.ask("Hi")
    expect(chat.answer.locator("p").first).to_have_text("Hello")
    expect(chat.answer.locator("blockquote")).to_have_text("⚠️ The answer was cut off at Max tokens (1).")
    expect(chat.panel).to_contain_text("1 token, cold lease")
    chat.setting("Max tokens").fill("0")
    assert "3 tokens" in chat.figures_for("Hi")
    expect(chat.answer).to_have_text(ANSWER)


def test_only_another_model_resets_the_sliders(llms, visit):
    with visiting(chat_interface(llms), visit) as chat:
        picker = chat.page.get_by_label("Model", exact=True)
        sent = []
        chat.page.on("request", lambda request: sent.append(request.post_data or ""))
        chat.choose("plain")
        expect(chat.setting("Temperature")).to_have_value("0.25")
        chat.setting("Temperature").fill("0.5")
        picker.click()
        chat.box.click()
        chat.ask("Hi")
        chat.page.reload()
        expect(picker).to_have_value("plain")
        chat.choose("plain")
        chat.ask("Hi")
        assert sum('"Hi","",0,0.5,' in data for data in sent) == 2

        picker.click()
        picker.press("ArrowUp")
        picker.press("Enter")
        expect(picker).to_have_value("thinker")
        expect(chat.setting("Temperature")).to_have_value("1")


def test_the_panel_shows_an_answer_that_overtakes_its_earlier_request(llms, visit):
    demo = chat_interface(llms[1], lease_panel=True)
    (index,) = [index for index, event in demo.fns.items() if event.name == "show"]
    held = []

    def hold_the_first(route):
        if held or route.request.post_data_json["fn_index"] != index:
            route.continue_()
        else:
            held.append(route)

    with visiting(demo, visit) as chat:
        chat.page.goto("about:blank")
        chat.page.route("**/run/predict", hold_the_first)
        chat.page.goto(demo.local_url)
        eventually(lambda: chat.page.title() and held)  # routes are handled only during a call
        chat.ask("Hi")
        expect(chat.answer).to_have_text(ANSWER)
        held[0].continue_()
        expect(chat.panel).to_contain_text("3 tokens")


def test_a_model_given_by_id_loads_with_progress_and_survives_stop_and_failure(
    models, visit, tmp_path, monkeypatch
):
    ids = [shutil.copytree(models / "parrot", tmp_path / name) for name in ("small", "large", "<b>roken")]
    weights = (ids[2] / "model.safetensors").rename(tmp_path / "weights")
    with contextlib.closing(SmallHost(monkeypatch)) as host, visiting(chat_interface(ids), visit) as chat:
        host.gate.clear()
        chat.send("Hi")
        expect(chat.progress).to_have_text(re.compile(r"Loading small \(\d+ s\)"))
        chat.stop.click()
        expect(chat.box).to_have_value("Hi")
        expect(chat.reason.or_(chat.progress)).to_have_count(0)
        expect(chat.questions).to_have_count(0)

        chat.choose("large")
        expect(chat.progress).to_contain_text("large is waiting for another model to load")
        host.gate.set()
        expect(chat.progress).to_have_count(0)
        assert host.loaded == ["small", "large"]
        chat.ask("Hi")
        expect(chat.answer).to_contain_text(ANSWER)

        chat.choose("roken")
        expect(chat.reason).to_contain_text("<b>roken could not be loaded")
        with chat.page.expect_request("**/queue/join*"):
            chat.send("Anyone?")
        expect(chat.box).to_be_editable()
        expect(chat.box).to_have_value("Anyone?")
        expect(chat.reason).to_have_text(
            ["<b>roken could not be loaded. Try again, or tell the server's owner."]
        )
        weights.rename(ids[2] / "model.safetensors")
        chat.ask("Anyone?")
        expect(chat.messages.get_by_text(ANSWER)).to_have_count(2)
        expect(chat.reason.or_(chat.progress)).to_have_count(0)


def test_gradios_keywords_work_inside_an_authors_blocks(llms, visit, tmp_path, monkeypatch):
    monkeypatch.setenv("GRADIO_EXAMPLES_CACHE", str(tmp_path / "cache"))
    with gr.Blocks() as demo:
        inner = chat_interface(
            llms[0],
            sampling_params=SamplingParams(max_time=3),
            multimodal=True,
            examples=["An example"],
            run_examples_on_click=False,
            validator=lambda message: gr.validate("rude" not in message["text"], "Be <b>kind</b>."),
            stop_btn="Halt",
            flagging_mode="manual",
            flagging_dir=str(tmp_path),
        )
        chat_interface(llms[1], examples=["A cached <b>one"], cache_examples=True)
        greeting = [{"role": "assistant", "content": "Welcome"}]
        gr.Button("Greet").click(lambda said: said + greeting, inner.chatbot_value, inner.chatbot_value)
    Image.new("RGB", (32, 32), "red").save(tmp_path / "red.png")
    with visiting(demo, visit) as chat:
        chat.page.get_by_text("An example").click()
        expect(chat.box).to_have_value("An example")
        chat.send("Something rude")
        expect(chat.reason).to_have_text("Be <b>kind</b>.")
        expect(chat.box).to_have_value("Something rude")

        chat.page.locator("input[type=file]").set_input_files(tmp_path / "red.png")
        expect(chat.page.locator(".thumbnails img")).to_be_visible()
        chat.send("What is this?")
        expect(chat.reason).to_contain_text("this model reads only text")
        expect(chat.box).to_have_value("What is this?")
        chat.page.locator(".delete-button").click()

        chat.send(FOREVER)
        expect(chat.stop).to_have_text("Halt")
        expect(chat.answer).to_contain_text("The answer was cut off at its time limit.")
        expect(chat.box).to_be_editable()
        chat.press("Like")
        eventually(lambda: (log := tmp_path / "log.csv").exists() and FOREVER in log.read_text())
        chat.press("Greet")
        expect(chat.answer).to_contain_text("Welcome")
        expect(chat.questions).to_have_text([FOREVER])

        monkeypatch.delattr(llms[1]._client, "prompter")  # nothing can be generated any more
        chat.page.get_by_text("A cached <b>one").click()
        expect(chat.questions).to_have_text([FOREVER, "A cached <b>one"])
        expect(chat.answer).to_contain_text(ANSWER)
