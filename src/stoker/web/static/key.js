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

async function askForKey(wasRefused) {
  let answer = null;
  while (!answer) {
    answer = await ask({
      title: "This server needs a key",
      body: [
        h("p", "It was started with ", h("code", "--api-key"), " or ", h("code", "STOKER_API_KEY"), "."),
        wasRefused && notice("fault", "The server refused that key."),
        field("API key", h("input", { name: "key", type: "password", required: true, autocomplete: "off" })),
        h("label.choice", h("input", { name: "keeps", type: "checkbox" }), "Remember it on this device"),
      ],
      action: "Unlock",
      cancel: null,
    });
  }
  remember("key", answer.get("key").trim(), { forThisTab: !answer.has("keeps") });
}
