// Calls to the server, with a key that is asked for once however many of them were refused.
//
// Paths are relative to the page, so they hold under --api-prefix and behind a proxy.

import { h } from "./dom.js";
import { onRemembered, recall, remember } from "./preferences.js";
import { ask, confirmDeletion, field, iconButton, notice } from "./widgets.js";

// These may be read long after, so they say what happened. The banner says how things stand.
const UNREACHABLE = "The server could not be reached.";
const BROKEN_OFF = "The connection broke off.";
/** No answer at all, or a proxy's for a server that is down. */
const OUTAGES = [0, 502, 504];
let asking = null;

class ApiError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
    this.isOutage = OUTAGES.includes(status);
  }
}

/** `body` is a Blob, or else is sent as JSON. Throws unless the status is a success. */
export async function call(path, { body, method = body ? "POST" : "GET", signal, headers } = {}) {
  const data = body instanceof Blob ? body : body && JSON.stringify(body);
  for (;;) {
    const key = currentKey();
    const response = await fetch(path, { method, body: data, signal, headers: { ...headers, ...headersFor(key) } }).catch(
      (error) => Promise.reject(signal?.aborted ? error : new ApiError(UNREACHABLE)),
    );
    if (response.ok) return response;
    if (response.status !== 401) throw new ApiError(await reasonOf(response), response.status);
    await replaceKey(key);
  }
}

export async function json(path, options) {
  return (await call(path, options)).json();
}

export function about(path, model) {
  return `${path}?${new URLSearchParams({ model })}`;
}

/** The objects of one of Ollama's streams, up to the one for which `isLast` holds. */
export async function* events(response, isLast) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch((error) => {
      if (error.name === "AbortError") throw error;
      return { done: true };
    });
    if (done) throw new ApiError(BROKEN_OFF);
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const event of lines.filter(Boolean).map((line) => JSON.parse(line))) {
      if (event.error) throw new ApiError([event.error, event.advice].filter(Boolean).join(". "), 500);
      yield event;
      if (isLast(event)) return;
    }
  }
}

/** A header's value is bytes, one to a character. */
function headersFor(key) {
  const bytes = String.fromCharCode(...new TextEncoder().encode(key));
  return key ? { Authorization: `Bearer ${bytes}` } : {};
}

async function reasonOf(response) {
  const { error } = await response.json().catch(() => ({}));
  return error?.message ?? error ?? `The server answered with status ${response.status}.`;
}

function currentKey() {
  return recall("key") ?? "";
}

/** Resolves when there is another key to try than the one that was `refused`. */
async function replaceKey(refused) {
  if (currentKey() !== refused) return;
  asking ??= askForKey(Boolean(refused)).finally(() => (asking = null));
  await asking;
}

export async function changeKey() {
  keep(await keyDialog("Use another key", false, "Cancel"));
}

/** It shows while the page has a key. */
export function forgetKeyButton() {
  const node = iconButton("key", "Forget the key", async () => {
    const text = "The page will ask for a key again. Your chats stay in this browser.";
    if (await confirmDeletion("Forget the key?", text, "Forget")) remember("key", null);
  });
  const update = () => (node.hidden = !currentKey());
  onRemembered("key", update);
  update();
  return node;
}

async function askForKey(wasRefused) {
  let answer = null;
  while (!answer) answer = await keyDialog("This server needs a key", wasRefused, null);
  keep(answer);
}

function keyDialog(title, wasRefused, cancel) {
  return ask({
    title,
    body: [
      h("p", "Whoever runs the server can make one with ", h("code", "stoker key create"), "."),
      wasRefused && notice("fault", "The server refused that key."),
      field("API key", h("input", { name: "key", type: "password", required: true, autocomplete: "off" })),
      h("label.choice", h("input", { name: "keeps", type: "checkbox" }), "Remember it on this device"),
    ],
    action: "Unlock",
    cancel,
  });
}

function keep(answer) {
  if (answer) remember("key", answer.get("key").trim(), { forThisTab: !answer.has("keeps") });
}
