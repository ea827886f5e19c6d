// How a question and its reply look.

import { fill, h, patch } from "../dom.js";
import { count, duration, number, rate } from "../format.js";
import { markdownView } from "../markdown.js";
import { labelOf, server } from "../server.js";
import { copyButton, iconButton, notice, waiting } from "../widgets.js";
import { fileLabel } from "./attachments.js";
import { editorView } from "./composer.js";

const MET_LIMIT = "The reply met its limit, or filled the context. Both are in the chat settings.";

/** `resend(message, turn)` resolves to the turn that was given up, if the old one stays. */
export function turnView(turn, { model, resend }) {
  const thought = markdownView("div.markdown");
  const summary = h("summary");
  const thinking = h("details.thinking", { ontoggle: () => update(turn, place) }, summary, thought.node);
  const reply = markdownView("div.markdown.reply");
  const remarks = h("div.remarks");
  const footer = h("footer");
  const pencil = iconButton("edit", "Edit the message", edit);
  const attached = [turn.images.map((src) => h("img", { src, alt: "An attached image" })), turn.files.map(fileLabel)];
  const asked = h("div.asked", pencil, h("div", h("div.images", attached), turn.prompt && h("p", turn.prompt)));
  const question = h("div", asked);
  const node = h("article.turn", question, h("div.answer", thinking, reply.node, remarks, footer));
  let place;
  let editor = null;
  let setback = "";
  let wasThinking = false;

  function edit() {
    editor = editorView(turn, { model, send, close });
    fill(question, editor.node);
    update(turn, place);
    editor.focus();
  }

  function close() {
    [editor, setback] = [null, ""];
    fill(question, asked);
    update(turn, place);
    pencil.focus();
  }

  async function send(message) {
    const givenUp = await resend(message, turn);
    setback = givenUp?.error ? `${givenUp.error} The chat is unchanged.` : "";
    update(turn, place);
  }

  /** Redraws only what has changed. `place` is `{ run, later, canSend }`, and `run` is this turn's. */
  function update(latest, where) {
    [turn, place] = [latest, where];
    const { run, later, canSend } = place;
    const isThinking = Boolean(run && turn.thinking && !turn.reply);
    if (isThinking !== wasThinking) thinking.open = wasThinking = isThinking;
    thinking.hidden = !turn.thinking.trim();
    summary.textContent = isThinking ? "Thinking" : "Thoughts";
    node.ariaBusy = Boolean(run);
    pencil.disabled = !canSend;
    editor?.update(place);
    if (thinking.open) thought.show(turn.thinking, isThinking);
    reply.show(turn.reply, Boolean(run));
    patch(
      remarks,
      run && !turn.reply && !turn.thinking && waitingView(turn, run.progress),
      turn.dropped > 0 && notice("warning", cutText(turn.dropped)),
      turn.unseen > 0 && notice("warning", `${labelOf(turn.model)} cannot see images, so it answers without ${count(turn.unseen, "image")} of this chat.`),
      turn.figures?.metLimit && notice("info", MET_LIMIT),
      [turn.error, setback].map((text) => text && notice("fault", text)),
    );
    const actions = [
      turn.reply && copyButton("Copy the reply", () => turn.reply),
      !later && canSend && iconButton("retry", "Try again", () => send(turn)),
    ];
    patch(footer, !run && [h("ul.figures", figuresOf(turn)), h("div.actions", actions)]);
  }

  return { node, update };
}

function waitingView(turn, progress) {
  if (progress) {
    const { processed, total } = progress;
    const bar = h("progress", { value: processed, max: total, "aria-label": "The prompt's progress" });
    return waiting(`Reading the prompt: ${number(processed)} of ${count(total, "token")}`, bar);
  }
  const status = server.models.find(({ name }) => name === turn.model)?.status;
  const text = status?.state !== "loaded" ? "Loading the model" : status.waiting ? "Waiting for other requests" : "Starting";
  return waiting(text);
}

function cutText(dropped) {
  return `The chat is longer than the context, so the model did not see ${count(dropped, "token")} of it. Raise the context in the chat settings, or start a new chat.`;
}

function figuresOf({ model, figures, error }) {
  const name = h("li", labelOf(model));
  if (!figures) return [name, !error && h("li", "Stopped")];
  const { tokens, seconds, wait, prompt, cached } = figures;
  return [
    tokens > 1 && seconds > 0 && h("li.speed", rate(tokens / seconds)),
    h("li", count(tokens, "token")),
    h("li", `first after ${duration(wait)}`),
    h("li", `${number(cached)} of ${number(prompt)} prompt tokens cached`),
    name,
  ];
}
