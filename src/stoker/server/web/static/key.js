// The API key, asked for once however many requests were refused.

import { ask, confirmDeletion, field } from "./dialogs.js";
import { h } from "./dom.js";
import { onRemembered, recall, remember } from "./preferences.js";
import { iconButton, notice } from "./widgets.js";

let asking = null;

export function currentKey() {
  return recall("key") ?? "";
}

/** Resolves when there is another key to try than the one that was `refused`. */
export async function replaceKey(refused) {
  if (currentKey() !== refused) return;
  asking ??= askForKey(Boolean(refused)).finally(() => (asking = null));
  await asking;
}

export async function changeKey() {
  keep(await dialog("Use another key", false, "Cancel"));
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
  while (!answer) answer = await dialog("This server needs a key", wasRefused, null);
  keep(answer);
}

function dialog(title, wasRefused, cancel) {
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
