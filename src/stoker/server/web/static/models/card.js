// One stored model: its state, what can be done with it, and its plan.

import { about, call, json } from "../api.js";
import { preferModel } from "../chat/picker.js";
import { confirmDeletion } from "../dialogs.js";
import { fill, h, patch } from "../dom.js";
import { bytes, duration, number, rate, shortName } from "../format.js";
import { can, failure, refresh, server } from "../server.js";
import { button, facts, iconButton, notice, withCode } from "../widgets.js";
import { planView } from "./plan.js";

const STATES = { loading: "Loading", loaded: "Loaded", stopping: "Unloading" };
const PLACES = { ollama: "in Ollama's store", "hf-cache": "in Hugging Face's cache" };
/** By origin. stoker never changes another program's files. */
const REMOVALS = {
  store: ["Delete", "Its files leave the server's disk, except those that another model uses. Getting it back takes a download or an import."],
  ollama: ["Hide", "This only hides it from stoker, and frees no space. Its files stay in Ollama's store, where `ollama rm` deletes them, with Ollama as the server."],
};

export function modelCard(model) {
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
