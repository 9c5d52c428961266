"""How a message is drawn in the browser, and copied from it."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.chat_page import NEEDS_CHROMIUM
from tests.support.parrot import MARKUP
from tests.support.waiting import eventually

pytestmark = NEEDS_CHROMIUM


def test_nobodys_html_is_run_not_even_in_a_reopened_chat(chat):
    def check():
        chat.messages.get_by_text("Reasoning").click()
        expect(chat.messages.get_by_text(MARKUP.partition(" [link]")[0])).to_have_count(3)
        expect(chat.messages.locator("img, script, form, input, a[href^=javascript]")).to_have_count(0)
        assert chat.page.evaluate("window.ran") is None

    def new_chat():
        chat.page.get_by_role("button", name="New chat").click()
        expect(chat.page.get_by_test_id("bot")).to_have_count(0)

    chat.ask(MARKUP)
    check()
    saved = chat.page.locator("td", has_text='<img src="x"')
    expect(saved).to_be_visible()
    new_chat()
    saved.click()
    check()


def test_a_copy_is_the_text_as_it_was_written(chat):
    text = r"Use List<String> for \(x\), not ![a](b)"
    chat.ask(f"Say:{text}")
    chat.press("Copy message")
    eventually(lambda: chat.page.evaluate("navigator.clipboard.readText()"))
    assert chat.page.evaluate("navigator.clipboard.readText()") == text


def test_formulas_are_drawn_and_prices_and_code_are_not(chat):
    code = r'print(re.sub(r"\(\d+\)", "$$", "$$"))'
    chat.ask(f"Say:It is \\(x<y\\) for $5 and $6.\n\n\\[\na_1 * b_1\n\\]\n\n$$z$$\n\n```python\n{code}\n```")
    expect(chat.answer.locator(".katex annotation")).to_have_text(["x<y", "a_1 * b_1", "z"])
    expect(chat.answer.locator(".katex-display")).to_have_count(2)
    expect(chat.answer).to_contain_text("for $5 and $6.")
    expect(chat.answer.locator("pre")).to_have_text(code)


def test_price_ratings_are_no_formulas(chat):
    ratings = (
        "1. Pasta ($$), sushi ($$$) and tea ($$)\n2. Soup: $$\n3. Rice: $$, tea: $$\n4. $$ = fair, $$$ = dear"
    )
    chat.ask(f"Say:{ratings}\n\n| A | B |\n|-|-|\n| $$ | $$ |\n| $ | $$$ |\n\n$$\nx\n$$")
    expect(chat.answer.locator(".katex annotation")).to_have_text(["x"])
    expect(chat.answer.locator("li")).to_have_text([line[3:] for line in ratings.splitlines()])
    expect(chat.answer.locator("td")).to_have_text(["$$", "$$", "$", "$$$"])


def test_formulas_that_start_like_price_ratings_are_drawn(chat):
    chat.ask("Say:So: $$\nx^2$$\n\nSolve: $$x = 3\ny = 1$$\n\n$$ | x | = 3 $$ and $$a$$$$b$$")
    expect(chat.answer.locator(".katex annotation")).to_have_text(
        ["x^2", "x = 3 y = 1", "| x | = 3", "a", "b"]
    )


def test_code_beside_a_quoted_fence_is_shown_as_written(chat):
    chat.ask("Say:Put `<div>` in ```` ``` ```` or use `List<T>`.")
    expect(chat.answer.locator("code")).to_have_text(["<div>", "```", "List<T>"])


@pytest.mark.parametrize("marks", ["> ", "> > "])
def test_a_quoted_formula_is_drawn_without_the_marks_and_copied_with_them(chat, marks):
    lines = [r"\[", r"\begin{array}{c}", r"\hline x > 1", r"\end{array}", r"\]"]
    text = "\n".join(marks + line for line in lines)
    chat.ask(f"Say:{text}")
    expect(chat.answer.locator("blockquote .katex-html")).to_have_text(re.compile(r"^x>1\W*$"))
    chat.press("Copy message")
    eventually(lambda: chat.page.evaluate("navigator.clipboard.readText()") == text)


def test_an_arabic_line_item_or_cell_among_english_keeps_its_order(chat):
    arabic = "أنا أحب Python كثيرا"
    chat.ask(
        f"Say:Here is the translation:\n{arabic}\n\n- I love it very much\n- {arabic}\n\n"
        f"| English | Arabic |\n|-|-|\n| I love it very much | {arabic} |"
    )
    starts_on_the_right = """(block) => {
        const texts = document.createTreeWalker(block, NodeFilter.SHOW_TEXT);
        while (texts.nextNode() && !texts.currentNode.data.includes("أنا"));
        const [first, last] = ["أنا", "كثيرا"].map((word) => {
            const range = new Range();
            range.setStart(texts.currentNode, texts.currentNode.data.indexOf(word));
            range.setEnd(texts.currentNode, range.startOffset + 1);
            return range.getBoundingClientRect().x;
        });
        return first > last;
    }"""
    expect(blocks := chat.answer.locator(".md > *")).to_have_count(3)
    assert [block.evaluate(starts_on_the_right) for block in blocks.all()] == [True] * 3


def test_arabic_and_hebrew_run_from_right_to_left(chat):
    chat.ask(
        "Say:أنا أحب Python كثيرا\n\nPython היא שפת תכנות\n\nThe word שלום means peace\n\n- واحد\n- اثنان"
    )
    for block, direction in zip(
        chat.answer.locator(".md > *").all(), ["rtl", "rtl", "ltr", "rtl"], strict=True
    ):
        expect(block).to_have_css("direction", direction)
    chat.box.fill("ما هي Python؟")
    expect(chat.box).to_have_css("direction", "rtl")
    chat.page.reload()
    expect(chat.box).to_have_css("direction", "rtl")


def test_a_wide_table_and_long_formulas_scroll_on_a_phone(chat):
    table = "|" + " Temperature |" * 6 + "\n|" + "-|" * 6 + "\n|" + " Unquestionably |" * 6
    formula = r"\frac{" + "+".join("abcdefghijklmnopqrstuvwxyz") + "}{2}"
    size = chat.page.viewport_size
    chat.ask(f"Say:{table}\n\n\\[{formula}\\]\n\nSo \\({formula}\\)\n\n- Or \\({formula}\\)")
    chat.page.set_viewport_size({"width": 390, "height": 844})
    expect(chat.answer.locator(".katex")).to_have_count(3)
    scrolls = """block => [block, ...block.querySelectorAll("*")].some(
        (each) => getComputedStyle(each).overflowX == "auto" && each.scrollWidth > each.clientWidth + 50)"""
    for wide in chat.answer.locator(".md > *").all():
        eventually(lambda wide=wide: wide.evaluate(scrolls))
        assert wide.bounding_box()["x"] + wide.bounding_box()["width"] <= 390
    assert chat.answer.locator("td").first.bounding_box()["height"] < 50
    chat.page.set_viewport_size(size)


def test_an_image_in_an_answer_is_a_link_that_is_not_fetched(chat):
    url = f"{chat.page.url}cat.png"
    asked = []
    chat.page.on("request", lambda request: asked.append(request.url))
    diagram = f"```mermaid\ngraph TD\nA[\"<img src='{url}'>\"]\n```"
    chat.ask(f"Say:![A cat]({url}) ![]({url}) ![again][1] vec![2]\n\n{diagram}\n\n[1]: {url}")
    expect(chat.answer.locator(f"a[href='{url}']")).to_have_text(["Image: A cat", "Image:", "again"])
    expect(chat.answer).to_contain_text("vec![2]")
    expect(chat.answer.locator("pre")).to_contain_text("graph TD")
    expect(chat.messages.locator("img")).to_have_count(0)
    assert url not in asked


@pytest.mark.parametrize(
    "text",
    [
        "| A | B | C |\n|-|-|-|\n| ` | ![cat](/cat.png) <img src=/cat.png> | `x` |",
        "```` ` ```` ![cat](/cat.png) `x`",
    ],
)
def test_stray_backticks_hide_no_image(chat, text):
    chat.ask(f"Say:See:\n\n{text}")
    expect(chat.answer.locator("a")).to_have_text("Image: cat")
    expect(chat.messages.locator("img")).to_have_count(0)
