import { call } from "../api.js";
import { fill, h, patch } from "../dom.js";
import { shortName } from "../format.js";
import { icon } from "../icons.js";
import { changeKey } from "../key.js";
import { failure, onChange, refresh, server } from "../server.js";
import { button, emptyState, heading, notice, withCode } from "../widgets.js";
import { modelCard } from "./card.js";
import { pullView } from "./pull.js";
import { recommendedView } from "./recommended.js";

const ONE_MODEL = "This server was started with `-m` and keeps one model loaded. Without it, you can pull and manage models here.";
const NOT_FROM_HERE = "This server has no key, so models are pulled, unloaded and deleted only on its own machine. To do it from here, use a key from `stoker key create NAME --manage`, or start it with `STOKER_REMOTE_MANAGEMENT=on`.";
const ONLY_INFERS = "Your key may use models, but not pull, unload or delete them.";

export function modelsView() {
  let cards = new Map();
  const puller = pullView();
  const recommended = recommendedView(puller.pull);
  const remark = h("div");
  const problem = h("div");
  const outdated = h("div.stack");
  const list = h("div.stack");

  function update() {
    const keyOf = (model) => [model.name, model.id, model.origin, model.damage].join();
    const old = cards;
    cards = new Map(server.models.map((model) => [keyOf(model), old.get(keyOf(model)) ?? modelCard(model)]));
    if (String([...old.keys()]) !== String([...cards.keys()])) fill(list, [...cards.values()].map((card) => card.node));
    for (const model of server.models) cards.get(keyOf(model)).update(model);
    puller.node.hidden = !server.manages;
    const isListed = (status) => server.models.some((model) => !model.is_shared && model.status?.name === status.name && model.id === status.id);
    patch(outdated, server.manages ? server.loaded.filter((status) => !isListed(status)).map(outdatedRow) : []);
    patch(remark, remarkOf());
    recommended.update(server.manages && !cards.size && !node.hidden);
  }

  /** A model stays loaded when its name is removed or given other weights. */
  function outdatedRow({ name }) {
    const unload = () => call("stoker/stop", { body: { model: name } }).then(
      () => fill(problem) && refresh(),
      (error) => fill(problem, failure(error)),
    );
    const about = notice("info", `${shortName(name)} is loaded, but has since been changed or removed.`);
    return h("div.stack", about, h("div.actions", button(`Unload ${shortName(name)}`, unload)));
  }

  function remarkOf() {
    if (server.phase === "starting") return emptyState(icon("models"), "The model is loading");
    if (server.phase !== "ready") return null;
    if (!server.caller.manages) {
      if (server.caller.owner === "local") return notice("info", NOT_FROM_HERE);
      const change = button("Use another key", changeKey);
      return h("div.stack", notice("info", ONLY_INFERS), h("div.actions", change));
    }
    if (!server.keepsStore) return notice("info", ONE_MODEL);
    const how = "Pull one of these, which fit this machine, or any from Ollama's library or Hugging Face. `stoker import` adds your own file.";
    return !cards.size && emptyState(icon("models"), "No models yet", h("p", withCode(how)));
  }

  puller.node.hidden = true;
  onChange(() => server.phase !== "connecting" && update());
  const top = heading("Models", "What is on this server, and how each would be started.");
  const node = h("section.sheet", h("div.stack", top, puller.node, problem, outdated, list, remark, recommended.node));
  return { node, isLive: true };
}
