// The box under a chat, in which its next message is written. Each chat has its own draft.

import { fill, h } from "../dom.js";
import { icon } from "../icons.js";
import { recall, remember } from "../preferences.js";
import { iconButton } from "../widgets.js";
import { draftForm, isTouch } from "./draft.js";
import { modelOf, modelPicker } from "./picker.js";

const DOUBLE_CLICK_MS = 500;

export function composerView({ send, stop, chooseModel, editSettings }) {
  const drafts = new Map();
  let chat;
  let key;
  let isRunning = false;
  let clickedAt = -Infinity;
  const box = draftForm({ label: "Message", model: () => modelOf(chat), changed, submitted });
  const picker = modelPicker((name) => {
    box.complain(null);
    chooseModel(name);
  });
  const submit = h("button.primary.send", { type: "button", onclick }, icon("send"));
  fill(box.tools, picker.node, box.browse, iconButton("settings", "Chat settings", editSettings), submit);

  function update(shown, runs) {
    if (runs !== isRunning) fill(submit, icon(runs ? "stop" : "send"));
    [chat, isRunning] = [shown, runs];
    picker.update(chat);
    const wanted = chat.turns.length ? `draft:${chat.id}` : "draft";
    if (wanted === key) return refit();
    key = wanted;
    if (!drafts.has(key)) drafts.set(key, { prompt: recall(key) ?? "", images: [], files: [] });
    box.show(drafts.get(key));
  }

  function changed() {
    remember(key, drafts.get(key).prompt || null, { forThisTab: true });
    refit();
  }

  function refit() {
    submit.ariaLabel = submit.title = isRunning ? "Stop" : "Send";
    submit.disabled = !isRunning && (box.isEmpty() || !modelOf(chat));
    box.fit();
  }

  function submitted(message) {
    if (isRunning) return;
    box.show(Object.assign(drafts.get(key), { prompt: "", images: [], files: [] }));
    send(message);
    focus();
  }

  /** The first click turns Send into Stop, or Stop into Send. */
  function onclick({ timeStamp }) {
    if (timeStamp - clickedAt < DOUBLE_CLICK_MS) return;
    clickedAt = timeStamp;
    if (isRunning) stop();
    else box.form.requestSubmit();
  }

  function focus() {
    if (!isTouch.matches) box.text.focus(); // There a keyboard would cover half of the screen.
  }

  return { node: h("div.composing", box.problem, box.form), update, focus };
}
