// One turn of a chat: what is sent for it, and what comes back.

import { call, events } from "../api.js";
import { can } from "../server.js";

const NANOSECONDS = 1e9;

export function newTurn({ prompt, images }, model) {
  return { prompt, images, model: model.name, reply: "", thinking: "" };
}

/** Fills in the chat's last turn, and calls `changed` as it grows. A failure is kept in the turn. */
export async function generate({ id, turns }, model, settings, signal, changed) {
  const turn = turns.at(-1);
  const started = performance.now();
  let wait;
  try {
    const headers = { "X-Stoker-Conversation": id };
    const response = await call("api/chat", { body: requestFor(turns, model, settings), headers, signal });
    turn.dropped = Number(response.headers.get("X-Stoker-Truncated"));
    for await (const event of events(response, (event) => event.done)) {
      wait ??= (performance.now() - started) / 1000;
      turn.reply += event.message.content;
      turn.thinking += event.message.thinking ?? "";
      if (event.done) turn.figures = figuresOf(event, wait);
      changed();
    }
  } catch (error) {
    if (!signal.aborted) turn.error = error.message;
  }
}

function requestFor(turns, model, { system, thinks = true, ...options }) {
  const asked = (turn) => ({
    role: "user",
    content: turn.prompt,
    images: turn.images.map((address) => address.split(",")[1]),
  });
  // Many templates refuse two user messages in a row, so a turn without a reply is left out.
  const earlier = turns.slice(0, -1).filter((turn) => turn.reply);
  const messages = [
    ...(system ? [{ role: "system", content: system }] : []),
    ...earlier.flatMap((turn) => [asked(turn), { role: "assistant", content: turn.reply }]),
    asked(turns.at(-1)),
  ];
  const think = can(model, "thinking") && !thinks ? false : undefined;
  return { model: model.name, messages, think, options, _count_cached: true };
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
