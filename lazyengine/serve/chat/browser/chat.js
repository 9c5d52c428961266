// The browser's side of the chat. It owns the conversation: it locks the box during an exchange, takes back a
// message that got no answer, and keeps all of it for the tab. page.py says which event calls which method.

const NOT_SENT = "The message could not be sent. Try again, or shorten it.";
const INTERRUPTED = "The last answer was interrupted. Press Retry for a whole one.";

// How long after a cancel a token may still be under way.
const LAST_TOKEN_MS = 2000;

const update = (props) => ({ __type__: "update", ...props });
const textOf = (message) => message.content.map((part) => part.text ?? "").join("");
const filesOf = (message) => message.content.flatMap((part) => part.file ?? []);

// A box that takes images holds {text, files}, and any other a string.
const textIn = (draft) => draft?.text ?? draft ?? "";
const withText = (draft, text) => (draft?.files ? { ...draft, text } : text);

function prepend(draft, text, files = []) {
  const joined = withText(draft, [text, textIn(draft)].filter(Boolean).join("\n"));
  return draft?.files ? { ...joined, files: [...files, ...draft.files] } : joined;
}

// The events of the status line that page.py listens to.
const [LOADED, ENDED, CHANGED, SETTLED] = ["input", "stop", "select", "apply"];
// The methods that finish a change of the conversation. `settle` follows once the page shows it.
const CHANGING = new Set(["end", "undo", "clear", "newChat", "opened", "restore"]);

// A method takes the page's values, and returns those that it changes.
class Chat {
  // While an answer is asked for: the history and draft to go back to, and how the exchange has gone.
  exchange = null;
  settledHistory = [];
  // The copy for the tab's storage. Null until what was stored has been restored.
  kept = null;
  // This conversation's entry in the list of saved chats, as JSON.
  savedAs = null;
  // Gradio reports each cancel as a failure, so late that the next exchange may have begun.
  cancelsUnreported = 0;

  constructor(options) {
    this.options = options;
    this.storageKey = `${options.name}:${location.pathname}`;
    this.unescape = unescaper(options.escapes);
    // Gradio runs no events while it is reconnecting, and then reloads the page.
    document.addEventListener("input", ({ target }) => {
      if (this.kept && target === this.box) this.store({ draft: withText(this.kept.draft, target.value) });
    });
  }

  find(suffix) {
    return document.querySelector(`.${this.options.name}${suffix}`);
  }

  get box() {
    return this.find("-box :is(textarea, input[type=text])");
  }

  handle(method, values) {
    const [history, draft, status, saved, ...settings] = JSON.parse(JSON.stringify(values));
    const picked = this.options.savesChats ? settings.pop() : null;
    const changes = this[method]({ history: history ?? [], draft, status, saved, settings, picked }) ?? {};
    if (CHANGING.has(method)) setTimeout(() => this.trigger(CHANGED));
    const outputs = [changes.history, changes.draft, changes.status, changes.saved, ...(changes.settings ?? [])];
    return values.map((_, index) => (outputs[index] === undefined ? update({}) : outputs[index]));
  }

  // An exchange

  begin({ history, draft }) {
    if (this.exchange) return;
    this.exchange = { history, draft };
    this.showBusy(true, false);
    return {
      draft: update({ interactive: false, submit_btn: false, stop_btn: this.options.stopButton }),
      status: { answered: false, reason: "" },
    };
  }

  // Gradio has already written the edit into the history. If it is refused, it goes to the box.
  beginEdit({ history, draft }) {
    const before = this.settledHistory;
    const edited = history.find((message, index) => before[index] && textOf(message) !== textOf(before[index]));
    return this.begin({ history: before, draft: prepend(draft, edited && this.unescape(textOf(edited))) });
  }

  stop() {
    if (!this.exchange || this.exchange.stopped) return;
    this.exchange.stopped = true;
    this.cancelsUnreported++;
  }

  succeeded() {
    if (this.exchange) this.trigger(ENDED);
  }

  failed() {
    const { exchange } = this;
    if (this.cancelsUnreported) {
      this.cancelsUnreported--;
      // Gradio 6.0 reports nothing else. Later versions report success too, after the last token.
      if (exchange?.stopped) setTimeout(() => this.exchange === exchange && this.trigger(ENDED), LAST_TOKEN_MS);
    } else if (exchange) {
      exchange.failed = !exchange.stopped; // a cancel between two updates is reported twice
      this.trigger(ENDED);
    }
  }

  end(page) {
    if (!this.exchange) return;
    const { history, draft } = this.outcome(page);
    const reason = page.status.answered ? INTERRUPTED : NOT_SENT;
    const status = this.exchange.failed ? { answered: false, reason } : { ...page.status, progress: "" };
    this.exchange = null;
    this.showBusy(false, false);
    requestAnimationFrame(() => focusUnlessBusy(this.box));
    const unlocked = { interactive: true, submit_btn: this.options.submitButton, stop_btn: false };
    return { history, status, draft: update({ value: draft, ...unlocked }) };
  }

  // What the page would show if the exchange ended now.
  outcome(page) {
    const { history, draft } = this.exchange && !page.status.answered ? this.exchange : page;
    return { history: this.exchange?.cleared ? [] : history, draft };
  }

  showBusy(busy, answered) {
    this.find("")?.classList.toggle("waiting", busy && !answered && this.options.showsProgress);
    this.find("-saved")?.toggleAttribute("inert", busy);
  }

  // Removing messages

  undo({ history, draft }) {
    const last = history.findLastIndex((message) => message.role === "user");
    if (this.exchange || last < 0) return;
    return {
      history: history.slice(0, last),
      draft: prepend(draft, this.unescape(textOf(history[last])), filesOf(history[last])),
      status: { answered: false, reason: "" },
    };
  }

  // Tokens that are under way may fill the chat again, so `end` empties it once more.
  clear({ status }) {
    this.stop();
    if (this.exchange) this.exchange.cleared = true;
    return { history: [], status: { ...status, reason: "" } };
  }

  settle(page) {
    if (this.exchange) return;
    this.settledHistory = page.history;
    if (this.box) setWritingDirection(this.box); // a draft may have come back
    const saved = this.save(page.history, page.saved);
    this.keep(page);
    this.trigger(SETTLED);
    return { saved };
  }

  // Saved chats

  save(history, saved) {
    if (!this.options.savesChats) return;
    const plain = (key, value) => (key === "text" ? this.unescape(value) : value);
    const entry = history.length ? JSON.stringify(history, plain) : null;
    if (entry === this.savedAs) return;
    const index = saved.findIndex((chat) => JSON.stringify(chat) === this.savedAs);
    saved.splice(Math.max(index, 0), index < 0 ? 0 : 1, ...(entry ? [JSON.parse(entry)] : []));
    this.savedAs = entry;
    return saved;
  }

  newChat(page) {
    const saved = this.save(this.outcome(page).history, page.saved);
    this.savedAs = null;
    return { ...this.clear(page), saved };
  }

  opened({ saved, picked }) {
    this.savedAs = JSON.stringify(saved[picked]);
    return { status: { answered: false, reason: "" } };
  }

  // The tab's storage

  keep(page) {
    if (!this.kept) return;
    this.showBusy(Boolean(this.exchange), page.status.answered);
    const { answered, reason } = page.status;
    const interrupted = this.exchange ? answered && !this.exchange.cleared : reason === INTERRUPTED;
    this.store({ ...this.outcome(page), settings: page.settings, savedAs: this.savedAs, interrupted });
  }

  store(changes) {
    Object.assign(this.kept, changes);
    try {
      sessionStorage.setItem(this.storageKey, JSON.stringify(this.kept));
    } catch {
      // The storage is full, or barred to an embedded page. The chat works without it.
    }
  }

  stored() {
    try {
      return JSON.parse(sessionStorage.getItem(this.storageKey));
    } catch {
      return null;
    }
  }

  restore({ history, draft, settings }) {
    const stored = this.stored();
    this.kept = { history, draft, defaults: JSON.stringify(settings) };
    if (!stored) return;
    this.savedAs = stored.savedAs;
    return {
      history: stored.history,
      draft: prepend(draft && withText(draft, ""), textIn(stored.draft), stored.draft?.files),
      status: { answered: false, reason: stored.interrupted ? INTERRUPTED : "" },
      // Other defaults mean that the app has changed, and may refuse the old values.
      settings: stored.defaults === this.kept.defaults ? stored.settings : [],
    };
  }
}

// Gradio runs this again whenever it draws the status line anew, as when a tab is reopened.
function mountChat(options, trigger) {
  const isNew = !window[options.name];
  const chat = (window[options.name] ??= new Chat(options));
  chat.trigger = trigger;
  if (!isNew) return;
  copyAndEditAsWritten(options.name, chat.unescape);
  followWritingDirection(options.name);
  hideNoticeMarks(options.name);
  // Gradio draws each component when its code has arrived, and one that is not yet drawn may miss a value.
  const loadOnceDrawn = () => (chat.find("") && chat.box ? chat.trigger(LOADED) : setTimeout(loadOnceDrawn, 50));
  setTimeout(loadOnceDrawn, 50);
}
