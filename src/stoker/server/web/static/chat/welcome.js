// What a chat shows before its first message.

import { h } from "../dom.js";
import { can, labelOf, server } from "../server.js";
import { button, emptyState, logo } from "../widgets.js";

const OPENERS = [
  "Why is the sky blue?",
  "Write a Python function that merges two sorted lists",
  "Give me three ideas for a rainy Sunday",
];

export function welcome(model, send) {
  if (server.phase === "starting") {
    return emptyState(logo(), "Lighting the fire", h("p", "The model is loading. You can write in the meantime."));
  }
  if (model) {
    const invitation = can(model, "vision") ? "Write, or paste an image." : "Write, or try one of these.";
    const openers = OPENERS.map((prompt) => button(prompt, () => send({ prompt, images: [], files: [] })));
    const about = h("p", h("b", labelOf(model.name)), ` answers from this server. ${invitation}`);
    return emptyState(logo(), "What shall we work on?", about, h("div.openers", openers));
  }
  if (server.phase !== "ready") return null;
  const next = server.manages
    ? [h("p", "Pull a model, and it will answer here."), h("a.button.primary", { href: "#models" }, "Get a model")]
    : h("p", server.keepsStore ? "This server has none, and you may not pull one." : "This server's model embeds or ranks text, and cannot chat.");
  return emptyState(logo(), "No model to chat with", next);
}
