// Shows Markdown as it arrives. The server parses it, and what it has not seen yet is plain text.

import { json } from "./api.js";
import { h, mathml, patch } from "./dom.js";
import { copyButton } from "./widgets.js";

// Parsing takes time from the model, so it rests several times as long as it has worked.
const REST = { factor: 8, leastMs: 200, mostMs: 2000 };
const REFUSALS = [400, 413];
const HOLDS_TEXT = "p, ul, ol, li, blockquote, h2, h3, h4, h5, h6, figure, pre, pre > code";
const START = { length: 0, blocks: 0 };
/** A chat that is opened asks for one reply at a time. */
let queue = Promise.resolve();

export function markdownView(selector) {
  const node = h(selector);
  const plain = h("span.unparsed");
  let text = "";
  let isGrowing = false;
  let parsed = "";
  /** The part of `parsed` that more text cannot change, and is not sent again. */
  let settled = START;
  let isAsking = false;
  let restsUntil = 0;
  let refused = null;

  function show(latest, grows = false) {
    [text, isGrowing] = [latest.replace(/\r\n?/g, "\n").trimEnd(), grows];
    if (!text.startsWith(parsed)) {
      [parsed, settled] = ["", START];
      node.replaceChildren();
    }
    showPlain();
    const isResting = isGrowing && performance.now() < restsUntil;
    if (isAsking || isResting || wanted() === parsed || (refused && text.startsWith(refused))) return;
    isAsking = true;
    queue = queue.then(parse).catch(reportError);
  }

  /** A dash that begins a list would for a moment underline the text above it. */
  function wanted() {
    return isGrowing ? text.replace(/\n[ \n]{0,9}[-=]{1,2}$/, "") : text;
  }

  async function parse() {
    const [source, began] = [wanted(), performance.now()];
    const tail = source.slice(settled.length);
    const tree = await json("stoker/markdown", { body: new Blob([tail]) }).catch((error) => {
      if (REFUSALS.includes(error.status)) refused = source;
    });
    isAsking = false;
    if (tree && text.startsWith(source)) {
      plain.remove();
      patch(node, [...node.children].slice(0, settled.blocks), tree.blocks.map((block) => build(block)));
      const length = tail.split("\n", tree.settled_lines).reduce((sum, line) => sum + line.length + 1, 0);
      settled = { length: settled.length + length, blocks: settled.blocks + tree.settled_blocks };
      parsed = source;
    }
    const now = performance.now();
    restsUntil = now + Math.min(Math.max((now - began) * REST.factor, REST.leastMs), REST.mostMs);
    if (tree) show(text, isGrowing);
  }

  function showPlain() {
    const rest = text.slice(parsed.length);
    if (!rest) return plain.remove();
    if (plain.textContent !== rest) plain.textContent = rest;
    if (node.contains(plain)) return;
    let end = node;
    while (end.lastChild?.matches?.(HOLDS_TEXT)) end = end.lastChild;
    end.append(plain);
  }

  return { node, show };
}

/** `item` is a text, or `[tag, attributes, ...children]`. */
function build(item, inherited = h) {
  if (typeof item === "string") return item;
  const [tag, attributes, ...rest] = item;
  const make = tag === "math" ? mathml : inherited;
  const children = rest.map((child) => build(child, make));
  if (tag === "a") return h("a", { ...attributes, title: attributes.href, target: "_blank", rel: "noreferrer" }, children);
  if (tag === "table") return h("div.table", h("table", children));
  if (tag !== "pre") return make(tag, attributes, children);
  const code = h("code", children);
  const caption = h("figcaption", h("span", attributes.language), copyButton("Copy the code", () => code.textContent));
  return h("figure.code", caption, h("pre", { tabindex: 0 }, code));
}
