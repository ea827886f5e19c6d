// The forms in which a message is written: under the chat, or in the place of an earlier one.

import { acceptDrops, chooseFiles, fill, h } from "../dom.js";
import { count } from "../format.js";
import { recall, remember } from "../preferences.js";
import { can, labelOf } from "../server.js";
import { button, icon, iconButton, notice } from "../widgets.js";
import { fileLabel, isImage, readImage, readText } from "./attachments.js";
import { modelOf, modelPicker } from "./settings.js";

const DOUBLE_CLICK_MS = 500;
const MOST_ATTACHMENTS = 8;
const isTouch = matchMedia("(pointer: coarse)");

/** Each chat has its own draft. */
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

/** The chat is unchanged until the edit is sent. */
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

/** `model()` is who will read it. `submitted(message)` is called only with one that it can read. */
function draftForm({ label, model, changed, submitted }) {
  let draft;
  const text = h("textarea", { rows: 1, "aria-label": label, placeholder: "Write a message" });
  const attached = h("div.attached");
  const problem = h("div");
  const tools = h("div.tools");
  const form = h("form.composer", attached, text, tools);
  const browse = iconButton("attach", "Attach images or text files", () => chooseFiles({ multiple: true }, attach));
  const isEmpty = () => !draft.prompt.trim() && !draft.images.length && !draft.files.length;
  const complain = (message) => fill(problem, message && notice("fault", message));

  /** The user's changes go into `wanted`. */
  function show(wanted) {
    draft = wanted;
    text.value = draft.prompt;
    complain(null);
    showAttached();
  }

  function showAttached() {
    const removable = (kind, index, name, picture) => {
      const remove = () => {
        draft[kind] = draft[kind].toSpliced(index, 1);
        complain(null);
        showAttached();
      };
      return h("span", picture, iconButton("close", `Remove ${name}`, remove));
    };
    fill(
      attached,
      draft.images.map((src, index) => removable("images", index, `image ${index + 1}`, h("img", { src, alt: `Image ${index + 1}` }))),
      draft.files.map((file, index) => removable("files", index, file.name, fileLabel(file))),
    );
    changed();
  }

  function fit() {
    text.style.height = "auto";
    if (text.scrollHeight) text.style.height = `${text.scrollHeight}px`;
  }

  function blindness() {
    return model() && !can(model(), "vision") && `${labelOf(model().name)} cannot see images. Choose a model with vision.`;
  }

  async function attach(files) {
    const target = draft; // The user may open another chat while they are read.
    complain(null);
    try {
      for (const file of files) {
        if (isImage(file) && blindness()) throw new Error(blindness());
        const [kind, read] = isImage(file) ? ["images", await readImage(file)] : ["files", await readText(file)];
        if (target[kind].length === MOST_ATTACHMENTS) throw new Error(`A message takes ${MOST_ATTACHMENTS} ${kind} at most.`);
        target[kind] = [...target[kind], read];
        showAttached();
      }
    } catch (error) {
      complain(error.message);
    }
  }

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (isEmpty() || !model()) return;
    if (draft.images.length && blindness()) return complain(blindness());
    complain(null);
    submitted({ ...draft, prompt: draft.prompt.replace(/^\s*\n/, "").trimEnd() });
  });
  text.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || isTouch.matches) return;
    event.preventDefault();
    form.requestSubmit();
  });
  text.addEventListener("input", () => {
    draft.prompt = text.value;
    changed();
  });
  text.addEventListener("paste", (event) => {
    // Office programs put a picture of copied text beside the text.
    const { files, types } = event.clipboardData;
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    attach([...files]);
  });
  acceptDrops(form, attach);

  return { problem, form, text, tools, browse, show, fit, isEmpty, complain };
}
