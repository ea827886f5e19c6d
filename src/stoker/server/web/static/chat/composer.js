// The box in which a message is written.

import { acceptDrops, chooseFiles, fill, h } from "../dom.js";
import { shortName } from "../format.js";
import { icon } from "../icons.js";
import { recall, remember } from "../preferences.js";
import { can } from "../server.js";
import { iconButton, notice } from "../widgets.js";
import { readImage } from "./images.js";
import { chosenModel, modelPicker } from "./picker.js";
import { editSettings } from "./settings.js";

const MOST_IMAGES = 8;
const isTouch = matchMedia("(pointer: coarse)");

export function composerView({ send, stop, modelChanged }) {
  let images = [];
  let isRunning = false;
  const text = h("textarea", { rows: 1, "aria-label": "Message", placeholder: "Write a message" });
  const attached = h("div.attached");
  const problem = h("div");
  const picker = modelPicker(modelChanged);
  const submit = h("button.primary.send");
  const browse = () => chooseFiles({ accept: "image/*", multiple: true }, attach);
  const tools = [iconButton("image", "Attach images", browse), iconButton("settings", "Chat settings", editSettings)];
  const form = h("form.composer", attached, text, h("div.tools", picker.node, tools, submit));
  const isEmpty = () => !text.value.trim() && !images.length;

  function update(runs = isRunning) {
    if (runs !== isRunning || !submit.firstChild) fill(submit, icon(runs ? "stop" : "send"));
    isRunning = runs;
    submit.ariaLabel = submit.title = isRunning ? "Stop" : "Send";
    submit.disabled = !isRunning && (isEmpty() || !chosenModel());
    picker.update();
    text.style.height = "auto";
    if (text.scrollHeight) text.style.height = `${text.scrollHeight}px`;
  }

  function set(message) {
    text.value = message.prompt;
    fill(problem);
    showImages(message.images);
    edited();
  }

  function edited() {
    remember("draft", text.value, { forThisTab: true });
    update();
  }

  function showImages(addresses) {
    images = addresses;
    const thumbnail = (src, index) =>
      h(
        "span",
        h("img", { src, alt: `Image ${index + 1}` }),
        iconButton("close", `Remove image ${index + 1}`, () => showImages(images.toSpliced(index, 1))),
      );
    fill(attached, images.map(thumbnail));
    update();
  }

  async function attach(files) {
    fill(problem);
    try {
      const model = chosenModel();
      if (model && !can(model, "vision")) {
        throw new Error(`${shortName(model.name)} cannot see images. Choose a model with vision.`);
      }
      for (const file of files) {
        const image = await readImage(file);
        if (images.length === MOST_IMAGES) throw new Error(`A message takes ${MOST_IMAGES} images at most.`);
        showImages([...images, image]);
      }
    } catch (error) {
      fill(problem, notice("fault", error.message));
    }
  }

  function focus() {
    if (!isTouch.matches) text.focus(); // There a keyboard would cover half of the screen.
  }

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (isRunning) return stop();
    if (submit.disabled) return;
    const message = { prompt: text.value.trim(), images };
    set({ prompt: "", images: [] });
    send(message);
    focus();
  });
  text.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || isTouch.matches) return;
    event.preventDefault();
    if (!isRunning) form.requestSubmit();
  });
  text.addEventListener("input", edited);
  text.addEventListener("paste", (event) => {
    // Office programs put a picture of copied text beside the text.
    const { files, types } = event.clipboardData;
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    attach([...files]);
  });
  acceptDrops(form, attach);
  text.value = recall("draft") ?? "";

  return { node: h("div.composing", problem, form), update, set, focus };
}
