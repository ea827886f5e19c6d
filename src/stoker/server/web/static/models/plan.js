// How a model is started, and why: what `stoker plan` prints.

import { h } from "../dom.js";
import { number } from "../format.js";
import { facts, notice, withCode } from "../widgets.js";
import { memoryBar } from "./memory.js";

const CHOOSERS = { user: "you", environment: "variable", planner: "rule", auto: "automatic" };

/** `shown` are the notes that the card has already. */
export function planView(plan, shown) {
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
    h("ul.choices", { "aria-label": "The engine's flags" }, plan.options.map(choice)),
  ];
}

function choice({ flag, values, source, reason }) {
  const words = [flag, ...values].join(" ");
  return h(
    "li",
    h("code", { title: words }, words),
    h(`span.tag.by-${source}`, CHOOSERS[source] ?? source),
    h("span.reason", withCode(reason)),
  );
}
