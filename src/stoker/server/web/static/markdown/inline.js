// Markdown within a line. HTML is not recognised, and a picture is a link, so nothing is fetched.

import { h } from "../dom.js";

const DEEPEST = 16;
const SAFE_ADDRESS = /^(https?:\/\/|mailto:)/i;
// Every repetition is bounded or consumes what it scans, so no text takes quadratic time.
const TOKEN = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<!`)(?<ticks>`{1,4})(?<code>[^`].{0,1000}?)(?<!`)\k<ticks>(?!`)/,
    /(?<picture>!)?\[(?<label>[^[\]\n]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"\n]{0,200}")?\)/,
    /<(?<bracketed>https?:\/\/[^\s<>]+)>/,
    /(?<bare>https?:\/\/(?:[^\s<>()"`*]|\([^\s<>()]{0,200}\)){1,2000}(?<![.,;:!?'_~\]]))/,
    /(?<run>\*+|_+|~~+)/,
    /\n/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

export function inline(text, { links = true } = {}) {
  const nodes = [];
  const openers = [];
  let position = 0;
  for (const match of text.matchAll(TOKEN)) {
    nodes.push(text.slice(position, match.index));
    position = match.index + match[0].length;
    const { run } = match.groups;
    if (run) emphasise(nodes, openers, run, text[match.index - 1] ?? " ", text[position] ?? " ");
    else nodes.push(nodeOf(match, links));
  }
  return [...nodes, text.slice(position)];
}

function nodeOf(match, links) {
  const { escaped, code, picture, label, target, bracketed, bare } = match.groups;
  if (escaped) return escaped;
  if (code) return h("code", code.replace(/^ (.+) $/, "$1"));
  const href = target ?? bracketed ?? bare;
  if (!href) return h("br");
  if (!links || !SAFE_ADDRESS.test(href)) return match[0];
  const words = label ? inline(label, { links: false }) : href;
  return h("a", { href, title: href, target: "_blank", rel: "noreferrer" }, picture && "Image: ", words);
}

/** A run of marks closes the nearest open runs of its kind, and what is left of it may open one. */
function emphasise(nodes, openers, run, before, after) {
  const mark = run[0];
  const isBoundary = (neighbour) => mark !== "_" || !/[\p{L}\p{N}]/u.test(neighbour);
  const opens = /\S/.test(after) && isBoundary(before);
  const closes = /\S/.test(before) && isBoundary(after);
  let left = run.length;
  if (left > 3) return void nodes.push(run);
  while (closes && left) {
    const depth = openers.findLastIndex((index) => nodes[index][0] === mark);
    if (depth < 0) break;
    const start = openers[depth];
    // In `**a*b*c**`, the mark after `a` opens.
    if (opens && left + nodes[start].length === 3) break;
    const used = Math.min(left, nodes[start].length, 2);
    const tag = mark === "~" ? "del" : used === 2 ? "strong" : "em";
    nodes.push(h(tag, nodes.splice(start + 1)));
    nodes[start] = nodes[start].slice(used);
    openers.length = nodes[start] ? depth + 1 : depth;
    left -= used;
  }
  if (left && opens && openers.length < DEEPEST) openers.push(nodes.length);
  nodes.push(mark.repeat(left));
}
