// A chat's own model, system message and sampling, and those that new chats begin with.

import { h, patch } from "../dom.js";
import { recall, remember } from "../preferences.js";
import { can, labelOf, server } from "../server.js";
import { ask, field } from "../widgets.js";

const LARGEST = 2 ** 31 - 1;
// By their names in Ollama's `options`.
const OPTIONS = {
  temperature: { label: "Temperature", min: 0, max: 5, step: "any" },
  top_p: { label: "Top-p", min: 0, max: 1, step: "any" },
  seed: { label: "Seed", min: 0, max: LARGEST },
  num_predict: { label: "Reply limit", min: 1, max: LARGEST },
  num_ctx: { label: "Context", min: 32, max: 2 ** 24 },
};

/** A chat keeps its model. A new one takes the last chosen, else one that is loaded, else the first. */
export function modelOf(chat) {
  const models = chatModels();
  const named = models.find(({ name }) => name === chat.model);
  return chat.turns.length ? named : (named ?? models.find(({ status }) => status) ?? models[0]);
}

export function preferredModel() {
  return recall("model");
}

export function preferModel(name) {
  remember("model", name);
}

export function modelPicker(chosen) {
  const node = h("select.picker", { "aria-label": "Model", onchange: () => chosen(node.value) });

  function update(chat) {
    const options = chatModels().map(({ name }) => h("option", { value: name }, labelOf(name)));
    patch(node, options, !modelOf(chat) && h("option", { value: "", disabled: true }, "Choose a model"));
    node.hidden = !options.length;
    node.title = modelOf(chat)?.name ?? "";
    if (node.value !== node.title) node.value = node.title;
  }

  return { node, update };
}

function chatModels() {
  return server.phase === "starting" ? [] : server.models.filter((model) => can(model, "completion"));
}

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
