// Which model answers.

import { h, patch } from "../dom.js";
import { recall, remember } from "../preferences.js";
import { can, labelOf, server } from "../server.js";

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
