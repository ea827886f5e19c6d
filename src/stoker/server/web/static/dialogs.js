import { h } from "./dom.js";
import { button } from "./widgets.js";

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
