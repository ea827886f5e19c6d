// An earlier message, open for editing in its place. The chat is unchanged until it is sent.

import { fill, h } from "../dom.js";
import { count } from "../format.js";
import { button } from "../widgets.js";
import { draftForm } from "./draft.js";

export function editorView({ prompt, images, files }, { model, send, close }) {
  let isBlocked = false;
  const box = draftForm({ label: "Edited text", model, changed, submitted: (message) => isBlocked || send(message) });
  const submit = h("button.primary", "Send the edit");
  const hint = h("div.hint");
  const onkeydown = ({ key }) => key === "Escape" && close();
  fill(box.tools, box.browse, button("Cancel", close), submit);
  box.show({ prompt, images, files });

  function changed() {
    submit.disabled = isBlocked || box.isEmpty();
    box.fit();
  }

  function update({ later, canSend }) {
    isBlocked = !canSend;
    hint.textContent = later ? `Sending removes ${count(later, "later message")}.` : "";
    changed();
  }

  return { node: h("div.editing", { onkeydown }, box.problem, box.form, hint), update, focus: () => box.text.focus() };
}
