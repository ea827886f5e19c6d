// Which model answers.

import { h, patch } from "../dom.js";
import { shortName } from "../format.js";
import { recall, remember } from "../preferences.js";
import { can, server, statusOf } from "../server.js";

/** The one last chosen, else one that is loaded, else the first. */
export function chosenModel() {
  const models = chatModels();
  return models.find(({ name }) => name === recall("model")) ?? models.find(statusOf) ?? models[0];
}

export function chooseModel(name) {
  remember("model", name);
}

export function modelPicker(changed) {
  const onchange = () => {
    chooseModel(node.value);
    changed();
  };
  const node = h("select.picker", { "aria-label": "Model", onchange });

  function update() {
    patch(node, chatModels().map(({ name }) => h("option", { value: name }, shortName(name))));
    node.hidden = !chosenModel();
    node.value = chosenModel()?.name ?? "";
  }

  return { node, update };
}

function chatModels() {
  return server.models.filter((model) => can(model, "completion"));
}
