// How a question and its reply look.

import { h, patch } from "../dom.js";
import { count, duration, number, rate, shortName } from "../format.js";
import { markdown } from "../markdown/blocks.js";
import { copyButton, iconButton, notice } from "../widgets.js";

const MET_LIMIT = "The reply met its limit, or filled the context. Both are in the chat settings.";

/** `update({ waitingFor, isRunning, isLast })` redraws only what has changed. */
export function turnView(turn, { retry, edit }) {
  const thought = h("div.markdown");
  const summary = h("summary");
  const thinking = h("details.thinking", summary, thought);
  const reply = h("div.markdown.reply");
  const remarks = h("div.remarks");
  const footer = h("footer");
  const images = turn.images.map((src) => h("img", { src, alt: "An attached image" }));
  const node = h(
    "article.turn",
    h("div.asked", images.length > 0 && h("div.images", images), turn.prompt && h("p", turn.prompt)),
    h("div.answer", thinking, reply, remarks, footer),
  );
  let wasThinking = false;

  function update({ waitingFor, isRunning, isLast }) {
    const isThinking = isRunning && Boolean(turn.thinking) && !turn.reply;
    if (isThinking !== wasThinking) thinking.open = wasThinking = isThinking;
    thinking.hidden = !turn.thinking.trim();
    summary.textContent = isThinking ? "Thinking" : "Thoughts";
    node.ariaBusy = isRunning;
    patch(thought, markdown(turn.thinking));
    patch(reply, markdown(turn.reply));
    patch(
      remarks,
      isRunning && !turn.reply && !turn.thinking && h("p.waiting", h("i.dot.loading"), waitingFor),
      turn.dropped > 0 && notice("warning", cutText(turn.dropped)),
      turn.figures?.metLimit && notice("info", MET_LIMIT),
      turn.error && notice("fault", turn.error),
    );
    const actions = [
      turn.reply && copyButton("Copy the reply", () => turn.reply),
      isLast && [iconButton("retry", "Try again", retry), iconButton("edit", "Edit the message", edit)],
    ];
    patch(footer, !isRunning && [h("ul.figures", figuresOf(turn)), h("div.actions", actions)]);
  }

  return { node, update };
}

function cutText(dropped) {
  return `The chat is longer than the context, so the model did not see ${count(dropped, "token")} of it. Raise the context in the chat settings, or start a new chat.`;
}

function figuresOf({ model, figures, error }) {
  const name = h("li", shortName(model));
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
