// The chats, and the replies that are under way in them, in this tab and in the others.
//
// They are stored in IndexedDB, since images outgrow localStorage. A tab never stores its own copy
// of a chat. It applies each change to the stored one, and tells the other tabs to read that again.

import { call, events } from "../api.js";
import { can, failure } from "../server.js";
import { notice } from "../widgets.js";
import { textOf } from "./attachments.js";
import { settingsBeforeChatsHadThem, settingsOf } from "./settings.js";

const TELL_EVERY_MS = 250;
const SAVE_EVERY_MS = 1000;
/** A tab that says nothing of its reply for so long has been closed. */
const SILENCE_MS = 4000;
const NANOSECONDS = 1e9;
const FORMAT = 1;
const STORE = "chats";
let database;

export class Chats {
  #chats = new Map();
  /** The ids of those that are new, or that the browser refused to store. */
  #unsaved = new Set();
  /** By chat: `{ turn, replaces, progress }`. */
  #runs = new Map();
  /** By chat, for this tab's runs. */
  #controllers = new Map();
  #tabs = new BroadcastChannel(`stoker:${location.pathname}`);

  /** Calls `changed()` when a chat does, `grew(id)` as a reply arrives, and `failed(notice)`. */
  constructor({ changed, grew, failed }) {
    Object.assign(this, { changed, grew, failed });
    this.loaded = savedChats().then(
      (saved) => saved.forEach((chat) => this.#chats.set(chat.id, completed(chat))),
      (error) => this.#cannotKeep(error),
    );
    this.#tabs.onmessage = ({ data }) => this.loaded.then(() => this.#hear(data));
  }

  /** It joins the others with its first message. */
  static blank() {
    return { id: newId(), turns: [] };
  }

  /** The newest first. */
  get all() {
    return [...this.#chats.values()].sort((one, other) => other.changed - one.changed);
  }

  find(id) {
    return this.#chats.get(id);
  }

  runOf(chat) {
    return this.#runs.get(chat.id);
  }

  /** As they will be if the reply that is under way succeeds. */
  turnsOf(chat) {
    return this.runOf(chat) ? withRun(chat.turns, this.runOf(chat)) : chat.turns;
  }

  /**
   * Adds a turn, or puts it in place of the turn `from` and all after it. Those go only when there
   * is a new reply. If there is none, this resolves to the turn that was given up.
   */
  async ask(chat, { prompt, images, files }, model, from = null) {
    const { id, turns } = chat;
    const place = from ? turns.findIndex((turn) => turn.id === from.id) : turns.length;
    const replaced = turns.slice(place);
    const turn = { id: newId(), prompt, images, files, model: model.name, reply: "", thinking: "" };
    const run = { turn, replaces: replaced.map((old) => old.id) };
    const losesNothing = replaced.length < 2 && !replaced[0]?.reply;
    const changed = Date.now();
    const save = () => this.#revise(id, (old) => ({ ...old, changed, turns: withRun(old.turns, run) }));
    const saveOften = throttled(SAVE_EVERY_MS, () => losesNothing && save());
    const tellOften = throttled(TELL_EVERY_MS, () => this.#tabs.postMessage({ id, run }));
    const controller = new AbortController();
    const settings = settingsOf(chat);
    if (!this.find(id)) {
      this.#chats.set(id, { id, changed, settings, model: model.name, turns: [turn] });
      this.#unsaved.add(id);
    }
    this.#runs.set(id, run);
    this.#controllers.set(id, controller);
    this.changed();
    saveOften();
    // A hidden tab's timers may run only once a minute, so the reply's events tell too.
    const heartbeat = setInterval(tellOften, TELL_EVERY_MS);
    await generate(id, [...turns.slice(0, place), turn], model, settings, controller.signal, (progress) => {
      run.progress = progress;
      this.grew(id);
      tellOften();
      saveOften();
    });
    clearInterval(heartbeat);
    const isKept = losesNothing || (turn.reply && !turn.error);
    if (isKept) await save();
    this.#runs.delete(id);
    this.#controllers.delete(id);
    this.#tabs.postMessage({ id, hasEnded: true });
    this.changed();
    return isKept ? null : turn;
  }

  stop({ id }) {
    this.#controllers.get(id)?.abort();
    this.#tabs.postMessage({ id, stops: true });
  }

  /** `fieldsFor(chat)` gives its new title, model or settings. */
  amend(chat, fieldsFor) {
    Object.assign(chat, fieldsFor(chat));
    this.changed();
    if (this.find(chat.id)) this.#revise(chat.id, (old) => ({ ...old, ...fieldsFor(old) }));
  }

  /** The chat stays until the server has deleted its snapshots, since only its id finds them. */
  async remove(chat) {
    this.stop(chat);
    this.failed(null);
    try {
      await call(`stoker/conversations/${chat.id}`, { method: "DELETE" });
    } catch (error) {
      error.message = `The chat is not deleted, since the server may still have a copy. ${error.message}`;
      return this.failed(failure(error));
    }
    await this.#revise(chat.id, () => null);
  }

  /** A chat that has been deleted stays so. */
  async #revise(id, change) {
    const revise = (chat) => chat && change(completed(chat));
    try {
      this.#put(id, await reviseChat(id, (stored) => revise(this.#unsaved.has(id) ? this.find(id) : stored)));
      this.#unsaved.delete(id);
      this.#tabs.postMessage({ id });
    } catch (error) {
      this.#put(id, revise(this.find(id)));
      this.#unsaved.add(id);
      this.#cannotKeep(error);
    }
    this.changed();
  }

  async #hear({ id, run, stops, hasEnded }) {
    if (stops) return this.#controllers.get(id)?.abort();
    if (run) return this.#follow(id, run);
    const stored = await savedChat(id).catch(() => this.find(id));
    if (!stored || !this.#unsaved.has(id)) this.#put(id, stored && completed(stored));
    if (hasEnded && !this.#controllers.has(id)) this.#runs.delete(id);
    this.changed();
  }

  #follow(id, run) {
    if (this.#controllers.has(id)) return;
    const isNew = this.#runs.get(id)?.turn.id !== run.turn.id;
    this.#runs.set(id, run);
    setTimeout(() => this.#runs.get(id) === run && this.#hear({ id, hasEnded: true }), SILENCE_MS);
    if (isNew) this.changed();
    else this.grew(id);
  }

  #put(id, chat) {
    if (chat) this.#chats.set(id, chat);
    else this.#chats.delete(id);
  }

  #cannotKeep(error) {
    this.failed(notice("warning", `This browser cannot keep chats, so a reload loses them. ${error?.message ?? ""}`));
  }
}

export function titleOf({ title, turns: [first] }) {
  return title || first?.prompt.slice(0, 80) || first?.files[0]?.name || "Untitled";
}

/** Fills in the fields that the first release did not store. */
function completed(chat) {
  const turns = chat.turns.map((turn, index) => ({ id: `${chat.id}-${index}`, files: [], ...turn }));
  return { model: turns.at(-1)?.model, settings: settingsBeforeChatsHadThem(), ...chat, turns };
}

function withRun(turns, { turn, replaces }) {
  const isReplaced = ({ id }) => id === turn.id || replaces.includes(id);
  const kept = turns.filter((old) => !isReplaced(old));
  return kept.toSpliced(turns.some(isReplaced) ? turns.findIndex(isReplaced) : kept.length, 0, turn);
}

function newId() {
  return Date.now().toString(36) + Math.random().toString(36).slice(2, 8);
}

function throttled(milliseconds, act) {
  let due = 0;
  return () => {
    if (performance.now() < due) return;
    due = performance.now() + milliseconds;
    act();
  };
}

/** Fills in the last turn, and calls `changed(progress)` as it grows. A failure is kept in the turn. */
async function generate(id, turns, model, settings, signal, changed) {
  const turn = turns.at(-1);
  const started = performance.now();
  let wait;
  turn.unseen = can(model, "vision") ? 0 : turns.flatMap(({ images }) => images).length;
  try {
    const headers = { "X-Stoker-Conversation": id };
    const response = await call("api/chat", { body: requestFor(turns, model, settings), headers, signal });
    turn.dropped = Number(response.headers.get("X-Stoker-Truncated"));
    for await (const event of events(response, (event) => event.done)) {
      if (!event.prompt_progress) wait ??= (performance.now() - started) / 1000;
      turn.reply += event.message.content;
      turn.thinking += event.message.thinking ?? "";
      if (event.done) turn.figures = measure(event, wait);
      changed(event.prompt_progress);
    }
  } catch (error) {
    if (!signal.aborted) turn.error = error.message;
  }
}

function requestFor(turns, model, { system, thinks = true, ...options }) {
  const messages = system ? [{ role: "system", content: system }] : [];
  let unanswered = [];
  // Many templates refuse two user messages in a row, so one without a reply joins the next.
  for (const turn of turns) {
    unanswered.push(turn);
    if (!turn.reply && turn !== turns.at(-1)) continue;
    const images = can(model, "vision") ? unanswered.flatMap((each) => each.images) : [];
    const content = unanswered.map(textOf).filter(Boolean).join("\n\n");
    messages.push({ role: "user", content, images: images.map((address) => address.split(",")[1]) });
    if (turn.reply) messages.push({ role: "assistant", content: turn.reply });
    unanswered = [];
  }
  const think = can(model, "thinking") && !thinks ? false : undefined;
  return { model: model.name, messages, think, options, _count_cached: true, _report_progress: true };
}

function measure(event, wait) {
  return {
    wait,
    tokens: event.eval_count ?? 0,
    seconds: (event.eval_duration ?? 0) / NANOSECONDS,
    prompt: event.prompt_eval_count ?? 0,
    cached: event.prompt_eval_cached_count ?? 0,
    metLimit: event.done_reason === "length",
  };
}

function savedChats() {
  return transact("readonly", (store) => store.getAll());
}

function savedChat(id) {
  return transact("readonly", (store) => store.get(id));
}

/** Stores what `revise` makes of the stored chat, or deletes it for null, with no other tab in between. */
async function reviseChat(id, revise) {
  let revised;
  await transact("readwrite", (store) => {
    const request = store.get(id);
    request.onsuccess = () => {
      revised = revise(request.result);
      if (revised) store.put(revised);
      else store.delete(id);
    };
    return request;
  });
  return revised;
}

async function transact(mode, act) {
  database ??= openDatabase();
  const transaction = (await database).transaction(STORE, mode);
  const request = act(transaction.objectStore(STORE));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

function openDatabase() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open(`stoker:${location.pathname}`, FORMAT);
    request.onupgradeneeded = () => request.result.createObjectStore(STORE, { keyPath: "id" });
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}
