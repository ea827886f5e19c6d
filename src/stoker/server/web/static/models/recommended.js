// What an empty store offers: the models that `stoker recommend` gives for this machine.

import { json } from "../api.js";
import { fill, h } from "../dom.js";
import { bytes, number, rate } from "../format.js";
import { failure, labelOf } from "../server.js";
import { button, notice } from "../widgets.js";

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
    fill(node, h("p.waiting", h("i.dot.loading"), "Finding models that fit this machine"));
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
