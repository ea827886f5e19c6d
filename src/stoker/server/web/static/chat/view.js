// The view of one chat, beside the list of the others.

import { fill, h, patch } from "../dom.js";
import { recall, remember } from "../preferences.js";
import { can, labelOf, onChange, refresh, server } from "../server.js";
import { button, emptyState, logo, notice } from "../widgets.js";
import { Chats } from "./chats.js";
import { composerView } from "./composer.js";
import { historyView } from "./history.js";
import { askForSettings, modelOf, preferModel, preferredModel, settingsOf } from "./settings.js";
import { turnView } from "./turn.js";

const FOLLOWING_PIXELS = 60;
/** Painting a long reply for each token would take a core from a model on the same machine. */
const DRAW_EVERY_MS = 80;
const OPENERS = [
  "Why is the sky blue?",
  "Write a Python function that merges two sorted lists",
  "Give me three ideas for a rainy Sunday",
];

export function chatView() {
  let blank = { ...Chats.blank(), model: preferredModel(), settings: recall("new-chat") };
  let id = blank.id;
  let timer = 0;
  const turnViews = new Map();
  const problem = h("div");
  const chats = new Chats({ changed: draw, grew: (grown) => grown === id && drawSoon(), failed: (why) => fill(problem, why) });
  const current = () => chats.find(id) ?? blank;
  const earlier = historyView(chats);
  const composer = composerView({ send, stop: () => chats.stop(current()), chooseModel, editSettings });
  const turns = h("div.turns", { role: "log", "aria-label": "Conversation" });
  const greeting = h("div.welcome");
  const remarks = h("div.remarks");
  const scroller = h("div.scroller", greeting, turns);
  const follow = follower(scroller, turns);
  const stage = h("div.stage", earlier.bar, scroller, h("div.warnings", problem, remarks), composer.node);
  const node = h("section.chat", earlier.node, stage);

  async function send(message, from) {
    const chat = current();
    const model = modelOf(chat);
    preferModel(model.name);
    if (chat === blank) {
      blank = Chats.blank();
      remember("new-chat", null);
    }
    history.replaceState(null, "", `#chat/${id}`);
    follow();
    const givenUp = await chats.ask(chat, message, model, from);
    refresh();
    return givenUp;
  }

  function chooseModel(model) {
    preferModel(model);
    chats.amend(current(), () => ({ model }));
  }

  async function editSettings() {
    const changes = await askForSettings(current());
    if (!Object.keys(changes).length) return;
    chats.amend(current(), (chat) => ({ settings: { ...settingsOf(chat), ...changes } }));
    remember("new-chat", blank.settings ?? null, { forThisTab: true });
  }

  function viewOf(turn) {
    if (!turnViews.has(turn.id)) turnViews.set(turn.id, turnView(turn, { model: () => modelOf(current()), resend: send }));
    return turnViews.get(turn.id);
  }

  /** The newest go first, since they are the ones in sight. */
  function drawTurns(isWanted = () => true) {
    const chat = current();
    const run = chats.runOf(chat);
    const canSend = !run && Boolean(modelOf(chat));
    chats.turnsOf(chat).toReversed().forEach((turn, later) => {
      const own = turn.id === run?.turn.id ? run : null;
      if (isWanted(own)) viewOf(turn).update(turn, { run: own, later, canSend });
    });
  }

  function drawSoon() {
    timer ||= setTimeout(() => {
      timer = 0;
      drawTurns((run) => run);
    }, DRAW_EVERY_MS);
  }

  function draw() {
    if (!chats.find(id) && id !== blank.id) {
      id = blank.id; // It has been deleted.
      if (!node.hidden) history.replaceState(null, "", "#chat/new");
    }
    const chat = current();
    const nodes = chats.turnsOf(chat).map((turn) => viewOf(turn).node);
    if (nodes.length !== turns.children.length || nodes.some((turn, index) => turn !== turns.children[index])) fill(turns, nodes);
    drawTurns();
    patch(remarks, warningsOf(chat).map((text) => notice("warning", text)));
    patch(greeting, !nodes.length && welcome(modelOf(chat), send));
    composer.update(chat, Boolean(chats.runOf(chat)));
    earlier.update(chat);
  }

  /** `#chat` is the chat that was open, and any unknown id a new one. */
  async function shown(wanted) {
    await chats.loaded;
    if (node.hidden) return;
    if (wanted) id = chats.find(wanted) ? wanted : blank.id;
    if (id === blank.id) blank.model = preferredModel();
    else history.replaceState(null, "", `#chat/${id}`);
    draw();
    follow();
    composer.focus();
  }

  addEventListener("keydown", ({ key, target }) => {
    if (key === "Escape" && !node.hidden && !target.closest("dialog, .editing, .history")) chats.stop(current());
  });
  onChange(draw);
  draw();
  return { node, shown };
}

function warningsOf(chat) {
  const model = modelOf(chat);
  if (model) return (model.status?.notes ?? []).filter((note) => note.severity === "warning").map((note) => note.text);
  if (!chat.turns.length || server.phase !== "ready") return [];
  return [`This chat's model, ${labelOf(chat.model)}, is no longer available. Choose another to go on.`];
}

/** Keeps the end in sight as it grows, until the reader scrolls up. What it returns goes there again. */
function follower(scroller, content) {
  let follows = true;
  let top = 0;
  const toEnd = () => {
    follows = true;
    scroller.scrollTop = scroller.scrollHeight;
    top = scroller.scrollTop;
  };
  scroller.addEventListener("scroll", () => {
    const below = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
    follows = below < FOLLOWING_PIXELS || (follows && scroller.scrollTop >= top);
    top = scroller.scrollTop;
  });
  const observer = new ResizeObserver(() => follows && toEnd());
  for (const part of [scroller, content]) observer.observe(part);
  return toEnd;
}

/** A chat shows this before its first message. */
function welcome(model, send) {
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
