import { fill, h, patch } from "../dom.js";
import { onChange, refresh, server, statusOf } from "../server.js";
import { notice } from "../widgets.js";
import { Chats } from "./chats.js";
import { composerView } from "./composer.js";
import { historyView } from "./history.js";
import { chooseModel, chosenModel } from "./picker.js";
import { turnView } from "./turn.js";
import { welcome } from "./welcome.js";

const FOLLOWING_PIXELS = 60;

export function chatView() {
  let chat = Chats.blank();
  let frame = 0;
  const turnViews = new WeakMap();
  const chats = new Chats({ changed: draw, grew: (grown) => grown === chat && drawSoon() });
  const earlier = historyView(chats);
  const composer = composerView({ send, stop: () => chats.stop(chat), modelChanged: drawSurroundings });
  const turns = h("div.turns", { role: "log", "aria-label": "Conversation" });
  const greeting = h("div.welcome");
  const warnings = h("div.warnings");
  const scroller = h("div.scroller", greeting, turns);
  const node = h("section.chat", earlier.node, h("div.stage", earlier.bar, scroller, warnings, composer.node));

  async function send(message) {
    const model = chosenModel();
    chooseModel(model.name);
    history.replaceState(null, "", `#chat/${chat.id}`);
    const reply = chats.ask(chat, message, model);
    scroller.scrollTop = scroller.scrollHeight;
    await reply;
    refresh();
  }

  function retry() {
    if (chosenModel()) send(chat.turns.pop());
  }

  /** The turn stays in the saved chat until the next message replaces it. */
  function edit() {
    composer.set(chat.turns.pop());
    composer.focus();
    draw();
  }

  function viewOf(turn) {
    if (!turnViews.has(turn)) turnViews.set(turn, turnView(turn, { retry, edit }));
    return turnViews.get(turn);
  }

  function drawTurn(turn) {
    const isLast = turn === chat.turns.at(-1);
    const model = server.models.find(({ name }) => name === turn.model);
    const waitingFor = model && statusOf(model)?.state === "loaded" ? "Reading" : "Loading the model";
    viewOf(turn).update({ waitingFor, isLast, isRunning: isLast && chats.isRunning(chat) });
  }

  /** The view follows a reply only while the reader is at its end. */
  function following(change) {
    const below = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
    change();
    if (below < FOLLOWING_PIXELS) scroller.scrollTop = scroller.scrollHeight;
  }

  function drawSoon() {
    frame ||= requestAnimationFrame(() => {
      frame = 0;
      following(() => chat.turns.slice(-1).forEach(drawTurn));
    });
  }

  function draw() {
    if (chat.turns.length && !chats.all.includes(chat)) return location.replace("#chat/new");
    following(() => {
      const nodes = chat.turns.map((turn) => viewOf(turn).node);
      if (nodes.length !== turns.children.length || nodes.at(-1) !== turns.lastChild) fill(turns, nodes);
      chat.turns.forEach(drawTurn);
      drawSurroundings();
    });
    earlier.update(chat);
  }

  function drawSurroundings() {
    const notes = (chosenModel() && statusOf(chosenModel())?.notes) ?? [];
    const texts = [chats.problem, ...notes.filter((note) => note.severity === "warning").map((note) => note.text)];
    patch(warnings, texts.map((text) => text && notice("warning", text)));
    patch(greeting, !chat.turns.length && welcome(send));
    composer.update(chats.isRunning(chat));
  }

  /** `#chat` is the chat that was open, and any unknown id a new one. */
  async function shown(id) {
    await chats.loaded;
    if (node.hidden) return;
    const wanted = id ? (chats.all.find((saved) => saved.id === id) ?? Chats.blank()) : chat;
    if (wanted !== chat && wanted.turns.length) chooseModel(wanted.turns.at(-1).model);
    chat = wanted;
    if (chat.turns.length) history.replaceState(null, "", `#chat/${chat.id}`);
    draw();
    scroller.scrollTop = scroller.scrollHeight;
    composer.focus();
  }

  addEventListener("keydown", ({ key }) => {
    if (key === "Escape" && !node.hidden && !document.querySelector("dialog")) chats.stop(chat);
  });
  onChange(drawSurroundings);
  return { node, shown };
}
