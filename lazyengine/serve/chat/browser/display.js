// What Gradio's components have no option for: copying, writing direction and focus.

// What history.py puts before the notices under an answer.
const NOTICE_MARK = "\u2063\u2063";

// Undoes the escapes of markup.py.
function unescaper(escapes) {
  return (text) => Object.entries(escapes).reduce((result, pair) => result.replaceAll(...pair), text);
}

// Gradio's Copy and Edit buttons take a message as it was sent to the page, escapes and all.
function copyAndEditAsWritten(name, unescape) {
  const forCopy = (text) => unescape(text).replaceAll(NOTICE_MARK, "");
  const { clipboard } = navigator;
  if (clipboard) {
    const write = clipboard.writeText.bind(clipboard);
    clipboard.writeText = (text) => write(forCopy(text));
  }
  // Over plain HTTP there is no `clipboard`, and Gradio copies from a text area that it puts in the body.
  document.addEventListener("copy", (event) => {
    if (!event.target.matches?.("body > textarea")) return;
    event.clipboardData.setData("text/plain", forCopy(event.target.value));
    event.preventDefault();
  });
  onNewContent(name, (element) => {
    for (const editor of element.querySelectorAll("textarea")) {
      editor.value = unescape(editor.value);
      editor.dispatchEvent(new Event("input", { bubbles: true }));
    }
  });
}

// By most words, because dir="auto" goes by the first, and an Arabic sentence may well begin with "Python".
function isRightToLeft(text) {
  const words = text.match(/\p{L}[\p{L}\p{M}]*/gu) ?? [];
  const scripts = /[\p{sc=Arabic}\p{sc=Hebrew}\p{sc=Syriac}\p{sc=Thaana}\p{sc=Nko}]/u;
  const count = words.filter((word) => scripts.test(word)).length;
  return count > 0 && (2 * count >= words.length || scripts.test(words[0]));
}

function followWritingDirection(name) {
  onNewContent(name, (element) => {
    for (const block of element.querySelectorAll(".md > :not(.code_wrap), .md :is(p, th, td)")) {
      if (isRightToLeft(block.textContent)) block.dir = "rtl";
    }
  });
  document.addEventListener("input", ({ target }) => {
    if (target.matches(`.${name}-box textarea`)) setWritingDirection(target);
  });
}

function setWritingDirection(box) {
  box.style.direction = isRightToLeft(box.value) ? "rtl" : "";
}

// The mark is invisible, but would take a line.
function hideNoticeMarks(name) {
  onNewContent(name, (element) => {
    for (const paragraph of element.querySelectorAll(".md > p")) {
      paragraph.hidden = paragraph.textContent.trim() === NOTICE_MARK;
    }
  });
}

// Calls `visit` with each element of the chat that has got new children.
function onNewContent(name, visit) {
  new MutationObserver((records) => {
    for (const element of new Set(records.map((record) => record.target))) {
      if (element.closest(`.${name}`)) visit(element);
    }
  }).observe(document.body, { childList: true, subtree: true });
}

// Leaves alone a visitor who is typing elsewhere or selecting text, or whose keyboard would cover the answer.
function focusUnlessBusy(box) {
  const isTyping = document.activeElement?.matches("input, textarea, [contenteditable]");
  if (isTyping || getSelection().toString() || matchMedia("(pointer: coarse)").matches) return;
  box?.focus({ preventScroll: true });
}
