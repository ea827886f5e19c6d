// A chat's own system message and sampling, and those that new chats begin with.

import { ask, field } from "../dialogs.js";
import { h } from "../dom.js";
import { recall, remember } from "../preferences.js";

const LARGEST = 2 ** 31 - 1;
// By their names in Ollama's `options`.
const OPTIONS = {
  temperature: { label: "Temperature", min: 0, max: 5, step: "any" },
  top_p: { label: "Top-p", min: 0, max: 1, step: "any" },
  seed: { label: "Seed", min: 0, max: LARGEST },
  num_predict: { label: "Reply limit", min: 1, max: LARGEST },
  num_ctx: { label: "Context", min: 32, max: 2 ** 24 },
};

export function settingsOf(chat) {
  return chat.settings ?? recall("defaults") ?? settingsBeforeChatsHadThem();
}

export function settingsBeforeChatsHadThem() {
  return recall("settings") ?? {};
}

/** Resolves to the settings that were changed, so that another tab's changes to the rest hold. */
export async function askForSettings(chat) {
  const old = { system: "", thinks: true, ...settingsOf(chat) };
  const numbers = Object.entries(OPTIONS).map(([name, { label, ...range }]) =>
    field(label, h("input", { name, type: "number", placeholder: "Auto", value: old[name], ...range })),
  );
  const choice = (name, checked, label) => h("label.choice", h("input", { name, type: "checkbox", checked }), label);
  const answer = await ask({
    title: "Settings of this chat",
    body: [
      h("p", "What you leave empty is up to the model. The limit and the context are in tokens."),
      field("System message", h("textarea", { name: "system", rows: 4 }, old.system)),
      h("div.fields", numbers),
      choice("thinks", old.thinks, "Let models that can think do so"),
      choice("isDefault", false, "Begin new chats with these settings"),
    ],
    action: "Save",
  });
  if (!answer) return {};
  const given = { system: answer.get("system").trim(), thinks: answer.has("thinks") };
  for (const name of Object.keys(OPTIONS)) given[name] = answer.get(name) ? Number(answer.get(name)) : undefined;
  if (answer.has("isDefault")) remember("defaults", given);
  return Object.fromEntries(Object.entries(given).filter(([name, value]) => value !== old[name]));
}
