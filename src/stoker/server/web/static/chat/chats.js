// The chats, and the replies that are under way in them.

import { call } from "../api.js";
import { deleteChat, saveChat, savedChats } from "./archive.js";
import { generate, newTurn } from "./reply.js";
import { chatSettings } from "./settings.js";

const SAVE_EVERY_MS = 1000;
const NOT_DELETED = "The chat is not deleted, since the server may still have a copy.";

export class Chats {
  /** The newest first. A chat joins them with its first message. */
  all = [];
  /** Why they cannot be kept or deleted, if that is so. */
  problem = "";
  #running = new Map();

  /** `changed` is called when the list or a chat's turns change, `grew` as a reply arrives. */
  constructor({ changed, grew }) {
    Object.assign(this, { changed, grew });
    this.loaded = this.#keep(savedChats().then((saved) => this.all.push(...saved)));
  }

  static blank() {
    return { id: Date.now().toString(36), changed: Date.now(), turns: [] };
  }

  isRunning(chat) {
    return this.#running.has(chat);
  }

  async ask(chat, message, model) {
    const controller = new AbortController();
    let savedAt = (chat.changed = Date.now());
    chat.turns.push(newTurn(message, model));
    this.all = [chat, ...this.all.filter((other) => other !== chat)];
    this.#running.set(chat, controller);
    this.#keep(saveChat(chat));
    this.changed();
    await generate(chat, model, chatSettings(), controller.signal, () => {
      this.grew(chat);
      if (Date.now() - savedAt < SAVE_EVERY_MS) return;
      savedAt = Date.now();
      this.#keep(saveChat(chat));
    });
    if (this.all.includes(chat)) await this.#keep(saveChat(chat));
    this.#running.delete(chat);
    this.changed();
  }

  stop(chat) {
    this.#running.get(chat)?.abort();
  }

  /** The chat stays until the server has deleted its snapshots, since only its id finds them. */
  async remove(chat) {
    this.stop(chat);
    try {
      await call(`stoker/conversations/${chat.id}`, { method: "DELETE" });
    } catch (error) {
      this.problem = `${NOT_DELETED} ${error.message}`;
      return this.changed();
    }
    if (this.problem.startsWith(NOT_DELETED)) this.problem = "";
    this.all = this.all.filter((other) => other !== chat);
    await this.#keep(deleteChat(chat));
    this.changed();
  }

  async #keep(work) {
    try {
      await work;
    } catch (error) {
      this.problem = `This browser cannot keep chats, so a reload loses them: ${error?.message}`;
    }
  }
}
