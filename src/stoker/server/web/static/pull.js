// Getting a model: the form, the recommendations, and each pull's progress.
//
// The server stops a pull when its client leaves, so the tab resumes its own after a reload.

import { call, events, json } from "./api.js";
import { fill, h } from "./dom.js";
import { bytes, duration, number, percent, rate } from "./format.js";
import { recall, remember } from "./preferences.js";
import { failure, labelOf, refresh } from "./server.js";
import { button, icon, iconButton, notice, waiting } from "./widgets.js";

// What people copy from a model's page is often the whole command.
const COMMAND = /^(ollama|stoker)\s+(run|pull)\s+/;

export function pullView() {
  const pulls = h("div.pulls");
  const dismissals = new Map();
  const unfinished = new Set();
  const input = h("input", {
    required: true,
    "aria-label": "Model to pull",
    placeholder: "qwen3:4b or hf.co/ORG/REPO:QUANT",
    autocapitalize: "off",
    spellcheck: "false",
  });
  const onsubmit = (event) => {
    event.preventDefault();
    const name = input.value.trim().replace(COMMAND, "");
    input.value = "";
    if (name) pull(name);
  };

  function mark(name, isUnfinished) {
    unfinished[isUnfinished ? "add" : "delete"](name);
    remember("pulls", [...unfinished], { forThisTab: true });
  }

  async function pull(name) {
    const controller = new AbortController();
    const dismiss = () => {
      controller.abort();
      mark(name, false);
      node.remove();
    };
    const bar = h("progress", { "aria-label": `Pulling ${name}` });
    const figures = h("p.figures", "Starting");
    const body = h("div", bar, figures);
    const node = h("div.card.pull", h("header", h("b", name), iconButton("close", `Dismiss ${name}`, dismiss)), body);
    dismissals.get(name)?.();
    dismissals.set(name, dismiss);
    mark(name, true);
    pulls.append(node);
    node.scrollIntoView({ block: "nearest" });
    try {
      const response = await call("api/pull", { body: { model: name }, signal: controller.signal });
      const describe = progressText();
      for await (const event of events(response, ({ status }) => status === "success")) {
        if (event.total) bar.value = (event.completed ?? 0) / event.total;
        else bar.removeAttribute("value");
        figures.textContent = describe(event);
      }
      await refresh();
      if (!controller.signal.aborted) dismiss();
    } catch (error) {
      if (controller.signal.aborted) return;
      fill(body, failure(error, () => pull(name)));
      if (error.isOutage) return;
      mark(name, false);
      input.value ||= name;
    }
  }

  const form = h("form.pulling", { onsubmit }, input, h("button.primary", icon("pull"), "Pull"));
  for (const name of recall("pulls") ?? []) pull(name);
  return { node: h("div", form, pulls), pull };
}

/** The speed counts from a task's first report, since a resumed download does not start at 0. */
function progressText() {
  const firsts = new Map();
  return ({ status, digest, total, completed = 0 }) => {
    if (!total) return status;
    if (!digest) return `${status} · ${percent(completed / total)}`;
    if (!firsts.has(status)) firsts.set(status, { completed, at: performance.now() });
    const first = firsts.get(status);
    const seconds = (performance.now() - first.at) / 1000;
    const speed = seconds > 1 ? (completed - first.completed) / seconds : 0;
    const pace = speed > 0 ? [`${bytes(speed)}/s`, `${duration((total - completed) / speed)} left`] : [];
    return [status, `${bytes(completed)} of ${bytes(total)}`, ...pace].join(" · ");
  };
}

/** An empty store offers the models that `stoker recommend` gives for this machine. */
export function recommendedView(pull) {
  const node = h("div.stack");
  let isAsked = false;

  function row({ name, purposes, download_bytes: size, runs_on: device, largest_context: context, speed }) {
    const pace = speed && `${speed.is_upper_bound ? "up to" : "about"} ${rate(speed.tokens_per_second)}`;
    const traits = [purposes.join(", "), bytes(size), device, `context up to ${number(context)}`, pace];
    const about = h("div", h("h2", { title: name }, labelOf(name)), h("ul.figures", traits.map((trait) => trait && h("li", trait))));
    return h("article.card", { "aria-label": name }, h("header", about, button("Pull", () => pull(name))));
  }

  async function ask() {
    fill(node, waiting("Finding models that fit this machine"));
    try {
      const fitting = (await json("stoker/recommend")).models.filter(({ fits }) => fits);
      fill(node, fitting.length ? fitting.map(row) : notice("info", "None of the recommended models fits this machine's memory."));
    } catch (error) {
      fill(node, failure(error, ask));
    }
  }

  function update(isWanted) {
    node.hidden = !isWanted;
    if (isWanted && !isAsked) ask();
    isAsked = isWanted;
  }

  return { node, update };
}
