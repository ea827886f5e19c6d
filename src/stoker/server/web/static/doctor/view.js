import { json } from "../api.js";
import { acceptDrops, chooseFiles, fill, h } from "../dom.js";
import { failure, onChange, server } from "../server.js";
import { button, heading, notice, withCode } from "../widgets.js";
import { diagnosisView } from "./diagnosis.js";

const ONLY_MANAGERS = "The doctor is for those who may manage this server.";

export function doctorView() {
  const top = heading("Doctor", "Why a model is slow or fails, and what to do about it.");
  const machine = machinePanel();
  const panels = h("div.stack", { hidden: true }, logPanel(), machine.node);
  const refusal = h("div", { hidden: true }, notice("info", ONLY_MANAGERS));
  const node = h("section.sheet", h("div.stack", top, refusal, panels));
  const isOffered = () => server.caller.manages;

  onChange(() => {
    panels.hidden = !isOffered();
    refusal.hidden = isOffered() || server.phase === "away";
    if (isOffered() && !node.hidden) machine.checkOnce();
  });
  return { node, isOffered };
}

function machinePanel() {
  const result = resultArea();
  const check = () => result.ask("stoker/doctor/machine", { method: "POST" }, "Checking");
  const about = "Drivers, GPUs, the engine, threads, memory and disk, where the server runs.";
  const node = panel("This machine", about, button("Check again", check), result.node);
  return { node, checkOnce: () => result.node.firstChild || check() };
}

function logPanel() {
  const result = resultArea();
  const read = (body, name) => result.ask("stoker/doctor/log", { body }, "Reading", name);
  const readFile = ([file]) => file && read(file, file.name);
  const text = h("textarea.log", {
    rows: 5,
    required: true,
    wrap: "off",
    spellcheck: "false",
    "aria-label": "Log",
    placeholder: "Paste a log here, or drop its file",
  });
  const onsubmit = (event) => {
    event.preventDefault();
    read(new Blob([text.value]));
  };
  const actions = h("div.actions", h("button.primary", "Diagnose"), button("Choose a file", () => chooseFiles({}, readFile)));
  const about = "From Ollama, llama.cpp or `nvidia-smi`, on any machine. This server reads it, and keeps nothing.";
  const node = panel("A log", about, null, h("form.stack", { onsubmit }, text, actions), result.node);
  acceptDrops(node, readFile);
  return node;
}

function panel(title, about, action, ...body) {
  const header = h("header", h("div", h("h2", title), h("p", withCode(about))), action);
  return h("section.card.panel", { "aria-label": title }, header, body);
}

/** Shows the answer to the latest question only. */
function resultArea() {
  const node = h("div.stack", { "aria-live": "polite" });
  let latest;

  async function ask(path, options, waiting, name) {
    const again = () => ask(path, options, waiting, name);
    const answer = json(path, options).then(diagnosisView, (error) => failure(error, again));
    latest = answer;
    fill(node, h("p.waiting", h("i.dot.loading"), waiting));
    const view = await answer;
    if (latest === answer) fill(node, name && h("p.source", name), view);
  }

  return { node, ask };
}
