// One stored model: its state, what can be done with it, and its plan.

import { about, call, json } from "../api.js";
import { chooseModel } from "../chat/picker.js";
import { confirmDeletion } from "../dialogs.js";
import { fill, h, patch } from "../dom.js";
import { bytes, duration, number, rate, shortName } from "../format.js";
import { can, refresh, server, statusOf } from "../server.js";
import { button, facts, iconButton, notice } from "../widgets.js";
import { planView } from "./plan.js";

const STATES = { loading: "Loading", loaded: "Loaded", stopping: "Unloading" };

export function modelCard(model) {
  const { name } = model;
  let working = null;
  let plannedFor = null;
  const state = h("span.state");
  const live = h("div.live");
  const problem = h("div");
  const plan = h("div.plan");
  const details = h("details", { ontoggle: update }, h("summary", "Plan and memory"), plan);
  const toggle = button("Load", () => (statusOf(model) ? unload() : load()));
  const chat = h("a.button.plain", { href: "#chat/new", onclick: () => chooseModel(name) }, "Chat");
  const trash = iconButton("remove", `Delete ${shortName(name)}`, remove);
  const node = h(
    "article.card.model",
    { "aria-label": shortName(name) },
    h(
      "header",
      h("div", h("div.title", h("h2", shortName(name)), state), h("ul.figures", traitsOf(model))),
      h("div.actions", can(model, "completion") && chat, toggle, trash),
    ),
    live,
    problem,
    details,
  );

  // Of all routes, only this one loads a model of any kind and asks nothing else of it.
  const load = () => act("loading", () => call(about("props", name)));
  const unload = () => act("stopping", () => call("stoker/stop", { body: { model: name } }));

  async function remove() {
    const text = `This removes it from the server's disk. Getting it back takes a download or an import of ${bytes(model.size)}.`;
    if (!(await confirmDeletion(`Delete ${shortName(name)}?`, text))) return;
    await act(statusOf(model) && "stopping", () => call("api/delete", { method: "DELETE", body: { model: name } }));
  }

  async function act(meanwhile, request) {
    if (working) return;
    working = meanwhile;
    fill(problem);
    update();
    await request().catch((error) => fill(problem, notice("fault", error.message)));
    await refresh({ listing: true });
    working = null;
    update();
  }

  async function showPlan(notes) {
    const wanted = plannedFor;
    const view = await json(about("stoker/plan", name)).then(
      (found) => planView(found, notes),
      (error) => notice("fault", error.message),
    );
    if (wanted === plannedFor) fill(plan, view);
  }

  function update() {
    const status = statusOf(model);
    const current = working ?? status?.state;
    patch(state, current && [h(`i.dot.${current}`), h("span", STATES[current])]);
    patch(live, status?.state === "loaded" && liveView(status));
    toggle.textContent = status && current !== "loading" ? "Unload" : "Load";
    toggle.ariaDisabled = Boolean(current) && current !== "loaded";
    toggle.hidden = trash.hidden = !server.manages;
    details.hidden = !server.caller.manages;
    const launch = details.open && !details.hidden ? `context ${status?.context}` : null;
    if (launch === plannedFor) return;
    plannedFor = launch;
    if (launch) showPlan(status?.notes ?? []);
  }

  details.open = !server.keepsStore;
  return { node, update };
}

function traitsOf({ details, size, capabilities = [] }) {
  const abilities = capabilities.filter((capability) => capability !== "completion");
  const traits = [details.family, details.parameter_size, details.quantization_level, bytes(size)];
  return [...traits, ...abilities].filter(Boolean).map((trait) => h("li", trait));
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
