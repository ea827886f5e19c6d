// A message that is being written or edited: its text and its attachments.

import { acceptDrops, chooseFiles, fill, h } from "../dom.js";
import { can, labelOf } from "../server.js";
import { iconButton, notice } from "../widgets.js";
import { fileLabel, isImage, readImage, readText } from "./attachments.js";

const MOST_ATTACHMENTS = 8;
export const isTouch = matchMedia("(pointer: coarse)");

/** `model()` is who will read it. `submitted(message)` is called only with one that it can read. */
export function draftForm({ label, model, changed, submitted }) {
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
