// The view of the stored models. Each has a card with its state, its actions and its plan.

import { about, call, changeKey, json } from "./api.js";
import { preferModel } from "./chat/settings.js";
import { fill, h, patch } from "./dom.js";
import { bytes, duration, number, percent, rate, shortName } from "./format.js";
import { pullView, recommendedView } from "./pull.js";
import { can, failure, onChange, refresh, server } from "./server.js";
import { button, confirmDeletion, emptyState, facts, heading, icon, iconButton, notice, withCode } from "./widgets.js";

const ONE_MODEL = "This server was started with `-m` and keeps one model loaded. Without it, you can pull and manage models here.";
const NOT_FROM_HERE = "This server has no key, so models are pulled, unloaded and deleted only on its own machine. To do it from here, use a key from `stoker key create NAME --manage`, or start it with `STOKER_REMOTE_MANAGEMENT=on`.";
const ONLY_INFERS = "Your key may use models, but not pull, unload or delete them.";
const STATES = { loading: "Loading", loaded: "Loaded", stopping: "Unloading" };
const PLACES = { ollama: "in Ollama's store", "hf-cache": "in Hugging Face's cache" };
/** By origin. stoker never changes another program's files. */
const REMOVALS = {
  store: ["Delete", "Its files leave the server's disk, except those that another model uses. Getting it back takes a download or an import."],
  ollama: ["Hide", "This only hides it from stoker, and frees no space. Its files stay in Ollama's store, where `ollama rm` deletes them, with Ollama as the server."],
};
const CHOOSERS = { user: "you", environment: "variable", planner: "rule", auto: "automatic" };
const PARTS = {
  weights: "Weights",
  kv: "KV cache",
  recurrent: "Recurrent state",
  compute: "Compute",
  projector: "Projector",
  draft: "Draft",
  overhead: "Engine",
};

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

function modelCard(model) {
  const { name, damage } = model;
  const [verb, consequence] = REMOVALS[model.origin] ?? [];
  let working = null;
  let plannedFor = null;
  const state = h("span.state");
  const live = h("div.live");
  const problem = h("div");
  const plan = h("div.plan");
  const details = h("details", { ontoggle: () => update() }, h("summary", "Plan and memory"), plan);
  const toggle = button("Load", () => (model.status ? unload() : load()));
  const chat = h("a.button.plain", { href: "#chat/new", onclick: () => preferModel(name) }, "Chat");
  const trash = verb && iconButton("remove", `${verb} ${shortName(name)}`, remove);
  const node = h(
    "article.card.model",
    { "aria-label": shortName(name) },
    h(
      "header",
      h("div", h("div.title", h("h2", shortName(name)), state), h("ul.figures", traitsOf(model))),
      h("div.actions", can(model, "completion") && chat, toggle, trash),
    ),
    damage && notice("fault", damage),
    live,
    problem,
    details,
  );

  // Of all routes, only this one loads a model of any kind and asks nothing else of it.
  const load = () => act("loading", () => call(about("props", name)));
  const unload = () => act("stopping", () => call("stoker/stop", { body: { model: name } }));

  async function remove() {
    if (!(await confirmDeletion(`${verb} ${shortName(name)}?`, withCode(consequence), verb))) return;
    await act(model.status && !model.is_shared ? "stopping" : null, () => call("api/delete", { method: "DELETE", body: { model: name } }));
  }

  async function act(meanwhile, request) {
    if (working) return;
    working = meanwhile;
    fill(problem);
    update();
    await request().catch((error) => fill(problem, failure(error)));
    await refresh();
    working = null;
    update();
  }

  async function showPlan(notes) {
    const wanted = plannedFor;
    const view = await json(about("stoker/plan", name)).then(
      (found) => planView(found, notes),
      (error) => failure(error, () => showPlan(notes)),
    );
    if (wanted === plannedFor) fill(plan, view);
  }

  function update(latest = model) {
    model = latest;
    const { status } = model;
    const current = working ?? status?.state;
    patch(state, current && [h(`i.dot.${current}`), h("span", STATES[current])]);
    patch(live, status?.state === "loaded" && (model.is_shared ? sharedView(status) : liveView(status)));
    toggle.textContent = status && current !== "loading" ? "Unload" : "Load";
    toggle.ariaDisabled = Boolean(current) && current !== "loaded";
    toggle.hidden = !server.manages || Boolean(damage);
    if (trash) trash.hidden = !server.manages;
    details.hidden = !server.caller.manages || Boolean(damage);
    const launch = details.open && !details.hidden ? `context ${status?.context}` : null;
    if (launch === plannedFor) return;
    plannedFor = launch;
    if (launch) showPlan(status?.notes ?? []);
  }

  details.open = !server.keepsStore;
  return { node, update };
}

function traitsOf({ details, size, capabilities, origin }) {
  const abilities = capabilities.filter((capability) => capability !== "completion");
  const traits = [details?.family, details?.parameter_size, details?.quantization_level, size && bytes(size)];
  return [...traits, ...abilities, PLACES[origin]].filter(Boolean).map((trait) => h("li", trait));
}

function sharedView(status) {
  return notice("info", `It shares the engine that is loaded as ${shortName(status.name)}, and takes no more memory.`);
}

function liveView(status) {
  const { memory, gpu_layers: onGpu, layers, slots, slots_in_use: busy, waiting } = status;
  const held = Object.entries(memory).map(([device, size]) => `${bytes(size)} ${device}`);
  return [
    facts({
      Holds: held.join(" + "),
      "Runs on": onGpu ? `GPU, ${onGpu} of ${layers} layers` : "CPU",
      Context: number(status.context),
      "Busy slots": `${busy} of ${slots}${waiting ? `, ${waiting} waiting` : ""}`,
      Speed: status.decode_rate && rate(status.decode_rate),
      "Unloads in": status.expires_in && duration(status.expires_in),
    }),
    status.notes.filter(({ severity }) => severity !== "info").map((note) => notice(note.severity, note.text)),
  ];
}

/** Shows what `stoker plan` prints. `shown` are the notes that the card has already. */
function planView(plan, shown) {
  const notes = plan.notes.filter(({ text }) => !shown.some((note) => note.text === text));
  return [
    h("div.devices", plan.devices.map(memoryBar)),
    facts({
      Context: `${number(plan.context)} tokens`,
      "Largest that fits": `${number(plan.largest_context)} tokens`,
      Slots: number(plan.slots),
      Engine: plan.engine,
    }),
    notes.map((note) => notice(note.severity, note.text)),
    h("ul.choices", { "aria-label": "The engine's flags" }, plan.options.map(flagRow)),
  ];
}

function flagRow({ flag, values, source, reason }) {
  const words = [flag, ...values].join(" ");
  return h(
    "li",
    h("code", { title: words }, words),
    h(`span.tag.by-${source}`, CHOOSERS[source] ?? source),
    h("span.reason", withCode(reason)),
  );
}

/** Shows what a model holds on a device, against what stoker may use. */
function memoryBar(device) {
  const { name, total, capacity } = device;
  const parts = Object.keys(PARTS).filter((part) => device[part]);
  const share = capacity ? ` (${percent(total / capacity)})` : "";
  const figures = `${bytes(total)} of ${bytes(capacity)}${share}`;
  const segment = (part) =>
    h(`i.part-${part}`, { style: { width: `${(100 * device[part]) / Math.max(capacity, total)}%` } });
  return h(
    "div.memory",
    h("p", h("b", name), h("span", figures)),
    h("div.bar", { role: "img", "aria-label": `${name}: ${figures}` }, parts.map(segment)),
    h("ul.legend", parts.map((part) => h("li", h(`i.part-${part}`), PARTS[part], h("b", bytes(device[part]))))),
  );
}
