// One turn of a chat: what is sent for it, and what comes back.

import { call, events } from "../api.js";
import { can } from "../server.js";
import { textOf } from "./attachments.js";

const NANOSECONDS = 1e9;

/** Fills in the last turn, and calls `changed(progress)` as it grows. A failure is kept in the turn. */
export async function generate(id, turns, model, settings, signal, changed) {
  const turn = turns.at(-1);
  const started = performance.now();
  let wait;
  turn.unseen = can(model, "vision") ? 0 : turns.flatMap(({ images }) => images).length;
  try {
    const headers = { "X-Stoker-Conversation": id };
    const response = await call("api/chat", { body: requestFor(turns, model, settings), headers, signal });
    turn.dropped = Number(response.headers.get("X-Stoker-Truncated"));
    for await (const event of events(response, (event) => event.done)) {
      if (!event.prompt_progress) wait ??= (performance.now() - started) / 1000;
      turn.reply += event.message.content;
      turn.thinking += event.message.thinking ?? "";
      if (event.done) turn.figures = figuresOf(event, wait);
      changed(event.prompt_progress);
    }
  } catch (error) {
    if (!signal.aborted) turn.error = error.message;
  }
}

function requestFor(turns, model, { system, thinks = true, ...options }) {
  const messages = system ? [{ role: "system", content: system }] : [];
  let unanswered = [];
  // Many templates refuse two user messages in a row, so one without a reply joins the next.
  for (const turn of turns) {
    unanswered.push(turn);
    if (!turn.reply && turn !== turns.at(-1)) continue;
    const images = can(model, "vision") ? unanswered.flatMap((each) => each.images) : [];
    const content = unanswered.map(textOf).filter(Boolean).join("\n\n");
    messages.push({ role: "user", content, images: images.map((address) => address.split(",")[1]) });
    if (turn.reply) messages.push({ role: "assistant", content: turn.reply });
    unanswered = [];
  }
  const think = can(model, "thinking") && !thinks ? false : undefined;
  return { model: model.name, messages, think, options, _count_cached: true, _report_progress: true };
}

function figuresOf(event, wait) {
  return {
    wait,
    tokens: event.eval_count ?? 0,
    seconds: (event.eval_duration ?? 0) / NANOSECONDS,
    prompt: event.prompt_eval_count ?? 0,
    cached: event.prompt_eval_cached_count ?? 0,
    metLimit: event.done_reason === "length",
  };
}
