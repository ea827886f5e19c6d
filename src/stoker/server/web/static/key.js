// The API key, asked for once however many requests were refused.

import { ask, field } from "./dialogs.js";
import { h } from "./dom.js";
import { recall, remember } from "./preferences.js";
import { notice } from "./widgets.js";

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
