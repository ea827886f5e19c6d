// Small parts that several views share.

import { fill, h } from "./dom.js";
import { icon } from "./icons.js";

const TICK_MS = 1500;

export function button(label, onclick, kind = "plain") {
  return h(`button.${kind}`, { type: "button", onclick }, label);
}

export function iconButton(name, label, onclick) {
  return h("button.bare", { type: "button", title: label, "aria-label": label, onclick }, icon(name));
}

export function copyButton(label, read) {
  const node = iconButton("copy", label, async () => {
    await copy(read());
    fill(node, icon("check"));
    setTimeout(() => fill(node, icon("copy")), TICK_MS);
  });
  return node;
}

/** `severity` is `info`, `warning`, `fault` or `healthy`. */
export function notice(severity, text) {
  const role = severity === "fault" && "alert";
  return h(`p.notice.${severity}`, { role }, icon(severity), h("span", withCode(text)));
}

/** The server's messages put commands between backticks. */
export function withCode(text) {
  return text.split(/`([^`\n]+)`/).map((part, index) => (index % 2 ? h("code", part) : part));
}

export function emptyState(picture, title, ...rest) {
  return h("div.empty", picture, h("h2", title), rest);
}

export function heading(title, about) {
  return h("header.heading", h("h1", title), h("p", about));
}

export function logo() {
  return h("img.logo", { src: new URL("icon.svg", import.meta.url).href, alt: "" });
}

export function facts(pairs) {
  const known = Object.entries(pairs).filter(([, value]) => value);
  return h("dl.facts", known.map(([name, value]) => h("div", h("dt", name), h("dd", value))));
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // Over plain HTTP from another machine, browsers offer only the old way.
  const put = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", put, { once: true });
  document.execCommand("copy");
}
