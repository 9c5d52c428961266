"""A message's Markdown on its way to the page. The model and the API keep the text as it was written.

Gradio's sanitiser removes scripts, but lets a message draw forms, load images from anywhere, and hide the
tags that a visitor is asking about. Each escape here is a spelling that nobody types, so it can be undone.
"""

from __future__ import annotations

import functools
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import gradio as gr
from markdown_it import MarkdownIt

from lazyengine.internals.gradio import map_texts

_LESS_THAN = "&#0060;"
_BANG = "&#0033;"
_PICTURE_LINK = "[&#0073;mage: "
# Invisible. Gradio looks for formulas even in code, and garbles that, so it is given marked delimiters.
_MARK = "\u2064\u2064"
# The mark of a quotation, on a line of a formula. To TeX it is a comment.
_QUOTE = "%\u2064quoted\n"
ESCAPES = {_LESS_THAN: "<", _BANG: "!", _PICTURE_LINK: "![", _MARK: "", _QUOTE: ">"}

_GRADIOS_DELIMITERS = [{"left": "$$", "right": "$$", "display": True}]
_DELIMITERS: list[dict[str, Any]] = [
    {"left": left + _MARK, "right": _MARK + right, "display": display}
    for left, right, display in (("$$", "$$", True), (r"\[", r"\]", True), (r"\(", r"\)", False))
]

_BLOCKS = MarkdownIt("commonmark", {"html": False}).enable("table").disable(["inline", "reference"])
_MAX_CELLS = 20_000
_BACKTICKS = re.compile("`+")
_CODE_OPENING = re.compile(r"\\.|(`+)", re.DOTALL)
_CELL = re.compile(r"(?:\\.|[^|\\])+")
# A formula holds no second opening, so that a text of unclosed ones takes linear time.
_FORMULA = re.compile(
    r"(?P<formula>\$\$.+?\$\$|\\\[(?:[^\\]|\\[^\[\]])+\\\]|\\\((?:[^\\]|\\[^()])+\\\))|\\.", re.DOTALL
)
_AFTER_A_PRICE = re.compile(r"[$)]|[,.;]\s")
_TEX_SIGN = re.compile(r"[\\=+^_{]")
_UNSAFE = re.compile(
    r"\\.|(?P<tag><(?=[A-Za-z/!?])(?![A-Za-z]+://))|(?P<image>!\[(?=[^\[\]]*\]\())|(?P<reference>!(?=!?\[))",
    re.DOTALL,
)
_SAFE = {"tag": _LESS_THAN, "image": _PICTURE_LINK, "reference": _BANG}


def escape_messages(chatbot: gr.Chatbot) -> None:
    """Makes the chatbot show HTML as text, images as links, and formulas as such."""
    if not (chatbot.render_markdown and chatbot.sanitize_html):
        return
    if mark_formulas := chatbot.latex_delimiters == _GRADIOS_DELIMITERS:
        chatbot.latex_delimiters = _DELIMITERS
    to_page, from_page = chatbot.postprocess, chatbot.preprocess

    def postprocess(value: Any) -> Any:
        shown = to_page(value and [_keep_indentation(message) for message in value])
        return map_texts(shown, lambda text: _escape(text, mark_formulas))

    def preprocess(payload: Any) -> Any:
        return from_page(payload and map_texts(payload, unescape))

    # Not a subclass: defining one makes Gradio write a .pyi file into the package.
    vars(chatbot).update(postprocess=postprocess, preprocess=preprocess)


def unescape(text: str) -> str:
    for escaped, plain in ESCAPES.items():
        text = text.replace(escaped, plain)
    return text


def _keep_indentation(message: Any) -> Any:
    # Gradio dedents a bare string. That breaks code, and the changed history would miss the cache.
    if isinstance(message, dict) and isinstance(message.get("content"), str):
        return {**message, "content": [{"type": "text", "text": message["content"]}]}
    return message


def _escape(text: str, mark_formulas: bool) -> str:
    if not re.search(r"<|!\[|\\[(\[]|\$\$|mermaid", text):
        return text
    return _escape_outside_code(unescape(text), mark_formulas)  # a cached example has been escaped before


# Cached, because Gradio postprocesses the whole history again for every new token.
@functools.lru_cache(maxsize=128)
def _escape_outside_code(text: str, mark_formulas: bool) -> str:
    pieces = []
    done = 0
    for start, end in [*_code_in(text), (len(text), len(text))]:
        prose = _UNSAFE.sub(lambda match: _SAFE.get(str(match.lastgroup), match[0]), text[done:start])
        pieces.append(_with_marked_formulas(prose) if mark_formulas else prose)
        pieces.append(_without_remote_diagram(text[start:end]))
        done = end
    return "".join(pieces)


def _code_in(text: str) -> Iterator[tuple[int, int]]:
    """Where the code blocks and code spans are, in which an escape would be shown as it is."""
    if _is_costly_to_parse(text):  # all of it is then escaped, which is safe
        return
    line_starts = [0, *(match.end() for match in re.finditer(r"\r\n?|\n", text)), len(text)]
    tokens = _BLOCKS.parse(text)
    rows = {token.map[0] for token in tokens if token.type == "tr_open" and token.map}
    # The cells of a table row share their line.
    kinds = {(token.map[0], token.map[1]): token.type for token in tokens if token.content and token.map}
    for (first, last), kind in kinds.items():
        start, end = line_starts[first], line_starts[last]
        if kind != "inline":
            yield start, end
        elif first in rows:
            for cell in _CELL.finditer(text, start, end):
                yield from _code_spans(text, *cell.span())
        else:
            yield from _code_spans(text, start, end)


def _is_costly_to_parse(text: str) -> bool:
    """The parser makes objects for each line and cell, also for the cells that a table's row leaves out."""
    blocks = (block.splitlines() or [""] for block in text.split("\n\n"))
    cells = sum(len(lines) * max(1, *(line.count("|") for line in lines)) for lines in blocks)
    return cells > min(len(text), _MAX_CELLS)


def _code_spans(text: str, start: int, end: int) -> Iterator[tuple[int, int]]:
    """A span ends at the next run of as many backticks."""
    runs: defaultdict[int, list[int]] = defaultdict(list)  # from a length, to where such runs start
    for run in _BACKTICKS.finditer(text, start, end):
        runs[len(run[0])].append(run.start())
    while opening := _CODE_OPENING.search(text, start, end):
        start = opening.end()
        closings = runs[len(opening[1] or "")]
        if (index := bisect_left(closings, start)) < len(closings):
            start = closings[index] + len(opening[1])
            yield opening.start(), start


def _with_marked_formulas(prose: str) -> str:
    pieces = []
    done = position = 0
    while match := _FORMULA.search(prose, position):
        position = match.end()
        if match[0].startswith("$$") and _starts_at_a_price(match):
            position -= len(match[0].lstrip("$"))
        elif match["formula"]:
            pieces += [prose[done : match.start()], _marked(match)]
            done = position
    return "".join([*pieces, prose[done:]])


def _starts_at_a_price(match: re.Match[str]) -> bool:
    """Reviews rate prices as $$ or $$$, in sentences, lists and tables."""
    body = match[0][2:-2]
    after = match.string[match.end() : match.end() + 2]
    if _AFTER_A_PRICE.match(body) or (after.startswith("$") and after != "$$"):
        return True
    ends_a_cell = body.lstrip()[:2] in ("| ", "|\n")
    leaves_its_line = "\n" in body and bool(_line_before(match).strip(" \t>"))
    return (ends_a_cell or leaves_its_line) and not _TEX_SIGN.search(body)


def _marked(match: re.Match[str]) -> str:
    text = match[0]
    first, *lines = text[2:-2].split("\n")
    if lines:
        before = _line_before(match)
        depth = before.removesuffix(before.lstrip(" \t>")).count(">")
        lines = [_unquoted(line, depth) for line in lines]
    return text[:2] + _MARK + "\n".join([first, *lines]) + _MARK + text[-2:]


def _unquoted(line: str, depth: int) -> str:
    rest = line.lstrip(" \t>")
    return line.removesuffix(rest).replace(">", _QUOTE, depth) + rest


def _line_before(match: re.Match[str]) -> str:
    return match.string[match.string.rfind("\n", 0, match.start()) + 1 : match.start()]


def _without_remote_diagram(code: str) -> str:
    """A Mermaid diagram can load images too, so one that names a URL stays code."""
    return code.replace("```mermaid", f"```mermaid{_MARK}", 1) if "//" in code else code
