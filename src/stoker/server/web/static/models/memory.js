// A bar for each device: what a model holds there, against what stoker may use.

import { h } from "../dom.js";
import { bytes, percent } from "../format.js";

const PARTS = {
  weights: "Weights",
  kv: "KV cache",
  recurrent: "Recurrent state",
  compute: "Compute",
  projector: "Projector",
  draft: "Draft",
  overhead: "Engine",
};

export function memoryBar(device) {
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
