// The doctor's view: it checks the machine or reads a log, and shows the diagnosis.

import { json } from "./api.js";
import { acceptDrops, chooseFiles, fill, h } from "./dom.js";
import { count } from "./format.js";
import { failure, onChange, server } from "./server.js";
import { button, facts, heading, icon, notice, waiting, withCode } from "./widgets.js";

const ONLY_MANAGERS = "The doctor is for those who may manage this server.";
const SEVERITIES = { fault: "Fault", warning: "Warning", info: "Note" };
const VERDICTS = { inconclusive: "info", "not-a-log": "info" };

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

  async function ask(path, options, doing, name) {
    const again = () => ask(path, options, doing, name);
    const answer = json(path, options).then(diagnosisView, (error) => failure(error, again));
    latest = answer;
    fill(node, waiting(doing));
    const view = await answer;
    if (latest === answer) fill(node, name && h("p.source", name), view);
  }

  return { node, ask };
}

function diagnosisView({ verdict, summary, findings, facts: known, unexplained, collect }) {
  return [
    notice(VERDICTS[verdict] ?? verdict, summary),
    findings.map(findingView),
    unexplained.length > 0 && aside("Failures that no finding explains", evidenceView(unexplained)),
    collect.length > 0 && aside("What would settle it", h("ul", collect.map((step) => h("li", withCode(step))))),
    Object.keys(known).length > 0 && aside("What the doctor saw", facts(known)),
  ];
}

function aside(title, body) {
  return h("section.aside", h("h3", title), body);
}

function findingView({ code, severity, summary, cost, fix, evidence, symptoms }) {
  const remark = (name, text) => text && h("div", h("dt", name), h("dd", withCode(text)));
  const symptom = (each) => h("div.symptom", h("p", withCode(each.summary)), evidenceView(each.evidence));
  return h(
    `article.finding.${severity}`,
    h("header", icon(severity), h("b", SEVERITIES[severity]), h("span", code)),
    h("h3", withCode(summary)),
    evidenceView(evidence),
    h("dl", remark("Cost", cost), remark("Fix", fix)),
    symptoms.length > 0 && h("details", h("summary", `${count(symptoms.length, "symptom")} of this`), symptoms.map(symptom)),
  );
}

function evidenceView(evidence) {
  const row = ({ file, line, text }) => h("li", h("span", line || file), h("samp", text));
  return evidence.length > 0 && h("ul.evidence", evidence.map(row));
}
