// Markdown as models write it, whole or cut off anywhere, as DOM nodes.

import { h } from "../dom.js";
import { copyButton } from "../widgets.js";
import { inline } from "./inline.js";

const DEEPEST = 12;
const MOST_COLUMNS = 64;
const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,}) *(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)])( {1,4}|$)/;
const COLUMN = /^:?-+:?$/;

// A reader gives the node that begins at a line and the index of the line after it, or nothing.
const LEAVES = [readCode, readHeading, readRule, readTable];
const CONTAINERS = [readQuote, readList];

export function markdown(text) {
  return blocks(text.split(/\r\n?|\n/), 0);
}

function blocks(lines, depth) {
  const readers = depth < DEEPEST ? [...LEAVES, ...CONTAINERS] : LEAVES;
  const nodes = [];
  let paragraph = [];
  for (let index = 0; index <= lines.length; ) {
    const line = lines[index]?.trim();
    const found = line && readers.reduce((first, read) => first || read(lines, index, depth), null);
    if (line && !found) paragraph.push(line);
    else if (paragraph.length) {
      nodes.push(h("p", inline(paragraph.join("\n"))));
      paragraph = [];
    }
    if (found) nodes.push(found[0]);
    index = found ? found[1] : index + 1;
  }
  return nodes;
}

function readCode(lines, start) {
  const [, indent, fence, language] = FENCE.exec(lines[start]) ?? [];
  if (!fence) return null;
  const closes = (line) => line.trim().startsWith(fence) && /^(`+|~+)$/.test(line.trim());
  const end = endOf(lines, start + 1, (line) => !closes(line));
  const text = lines.slice(start + 1, end).map((line) => outdent(line, indent.length)).join("\n");
  const caption = h("figcaption", h("span", language), copyButton("Copy the code", () => text));
  return [h("figure.code", caption, h("pre", { tabindex: 0 }, h("code", text))), Math.min(end + 1, lines.length)];
}

function readHeading(lines, start) {
  const [, marks, text] = HEADING.exec(lines[start]) ?? [];
  return marks && [h(`h${Math.min(marks.length + 1, 6)}`, inline(text)), start + 1];
}

function readRule(lines, start) {
  return RULE.test(lines[start]) && [h("hr"), start + 1];
}

function readTable(lines, start) {
  if (!lines[start].includes("|") || !lines[start + 1]?.includes("|")) return null;
  const columns = cells(lines[start + 1]);
  if (columns.length > MOST_COLUMNS || !columns.every((column) => COLUMN.test(column))) return null;
  const end = endOf(lines, start + 2, (line) => line.includes("|"));
  const row = (tag, line) =>
    h("tr", cells(line).map((cell, index) => h(tag + alignment(columns[index] ?? ""), inline(cell))));
  const body = lines.slice(start + 2, end).map((line) => row("td", line));
  return [h("div.table", h("table", h("thead", row("th", lines[start])), h("tbody", body))), end];
}

function readQuote(lines, start, depth) {
  const end = endOf(lines, start, (line) => QUOTE.test(line));
  const inner = lines.slice(start, end).map((line) => line.replace(QUOTE, ""));
  return end > start && [h("blockquote", blocks(inner, depth + 1)), end];
}

function readList(lines, start, depth) {
  const first = ITEM.exec(lines[start]);
  const isOrdered = (item) => /\d/.test(item[2]);
  const items = [];
  let end = start;
  for (let item = first; item && isOrdered(item) === isOrdered(first); ) {
    // Models indent an item's content by two spaces or more, whatever the width of its marker.
    const inside = item[1].length + 2;
    const next = endOf(lines, end + 1, (line) => !line.trim() || indentOf(line) >= inside);
    const rest = lines.slice(end + 1, next).map((line) => outdent(line, item[0].length));
    items.push(h("li", blocks([lines[end].slice(item[0].length), ...rest], depth + 1)));
    end = next;
    item = !RULE.test(lines[end] ?? "") && ITEM.exec(lines[end] ?? "");
  }
  return first && [isOrdered(first) ? h("ol", { start: parseInt(first[2]) }, items) : h("ul", items), end];
}

function endOf(lines, start, belongs) {
  let end = start;
  while (end < lines.length && belongs(lines[end])) end++;
  return end;
}

function indentOf(line) {
  return line[0] === "\t" ? Infinity : line.search(/[^ ]|$/);
}

function outdent(line, width) {
  return line.slice(line[0] === "\t" ? Math.min(width, 1) : Math.min(indentOf(line), width));
}

function cells(line) {
  const inner = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  return inner.split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function alignment(column) {
  return column.endsWith(":") ? (column.startsWith(":") ? ".centre" : ".right") : "";
}
