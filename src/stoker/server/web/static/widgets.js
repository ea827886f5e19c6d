// The parts that several views share: icons, buttons, notices and dialogs.

import { fill, h, svg } from "./dom.js";

const RING = "M12 3a9 9 0 1 0 0 18 9 9 0 0 0 0-18z";
const PATHS = {
  chat: "M6 4h12a3 3 0 0 1 3 3v7a3 3 0 0 1-3 3h-6l-5 4v-4H6a3 3 0 0 1-3-3V7a3 3 0 0 1 3-3z",
  models: "M12 3l9 4.5-9 4.5-9-4.5zM3 12l9 4.5 9-4.5M3 16.5l9 4.5 9-4.5",
  activity: "M3 13h4l2.5-8 5 14 2.5-6h4",
  doctor: "M5.5 19a9 9 0 1 1 13 0zM12 14l4-5",
  theme: `${RING}M12 3v18M12 8h4M12 12h6M12 16h4`,
  send: "M12 19V5M6 11l6-6 6 6",
  stop: "M7 7h10v10H7z",
  attach: "M18 8v7a6 6 0 0 1-12 0V7a4 4 0 0 1 8 0v8a2 2 0 0 1-4 0V8",
  file: "M6 3h8l4 4v14H6zM9 12h6M9 16h6",
  key: "M7 8a4 4 0 1 0 0 8 4 4 0 0 0 0-8zM11 12h10v4M17 12v3",
  settings: "M4 7h8M16 7h4M16 4v6M4 17h4M12 17h8M8 14v6",
  history: "M4 6h16M4 12h16M4 18h9",
  add: "M12 5v14M5 12h14",
  close: "M6 6l12 12M18 6L6 18",
  copy: "M9 9h11v11H9zM5 15H4V4h11v1",
  check: "M5 12.5l4.5 4.5 9.5-10",
  retry: "M20 12a8 8 0 1 1-3-6.2l3 2.7M20 4v4.5h-4.5",
  edit: "M4 20l1-4.5L16.5 4 20 7.5 8.5 19z",
  remove: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13",
  pull: "M12 4v11M7 10l5 5 5-5M5 20h14",
  info: `${RING}M12 11v5M12 8h.01`,
  warning: "M12 4l9.5 16h-19zM12 10v4M12 17h.01",
  fault: `${RING}M9 9l6 6M15 9l-6 6`,
  healthy: `${RING}M8 12.5l3 3 5-6`,
};
const TICK_MS = 1500;

export function icon(name) {
  const frame = { viewBox: "0 0 24 24", "aria-hidden": "true" };
  return svg("svg.icon", frame, svg("path", { d: PATHS[name] }));
}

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

export function waiting(...content) {
  return h("p.waiting", h("i.dot.loading"), content);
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

/** Resolves to the form's data, or to null if it was dismissed. */
export function ask({ title, body, action, kind = "primary", cancel = "Cancel" }) {
  const buttons = h(
    "footer",
    cancel && button(cancel, () => dialog.close()),
    h(`button.${kind}`, { value: "yes" }, action),
  );
  const form = h("form", { method: "dialog" }, h("h2", title), body, buttons);
  const dialog = h("dialog", { "aria-label": title }, form);
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue ? new FormData(form) : null);
    });
  });
}

export function confirmDeletion(title, text, action = "Delete") {
  return ask({ title, body: h("p", text), action, kind: "danger" });
}

export function field(label, control) {
  return h("label.field", h("span", label), control);
}
