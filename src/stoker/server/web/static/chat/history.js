// The list of earlier chats.

import { confirmDeletion } from "../dialogs.js";
import { h, patch } from "../dom.js";
import { icon } from "../icons.js";
import { iconButton } from "../widgets.js";

const TITLE_LENGTH = 80;

export function historyView(chats) {
  const list = h("ul");
  const fresh = () => h("a.button.plain", { href: "#chat/new" }, icon("add"), "New chat");
  const node = h("aside.history", { "aria-label": "Chats" }, fresh(), list);
  const toggle = iconButton("history", "Earlier chats", () => open(!node.classList.contains("open")));

  function open(isOpen) {
    toggle.ariaExpanded = node.classList.toggle("open", isOpen);
  }

  function entry(chat, current) {
    const title = chat.turns[0]?.prompt.slice(0, TITLE_LENGTH) || "Untitled";
    const remove = async () => {
      if (await confirmDeletion("Delete this chat?", title)) chats.remove(chat);
    };
    const link = h("a", { href: `#chat/${chat.id}`, "aria-current": chat === current && "true" }, title);
    return h("li", link, iconButton("remove", `Delete the chat ${title}`, remove));
  }

  function update(current) {
    const entries = chats.all.map((chat) => entry(chat, current));
    patch(list, entries.length ? entries : h("li.hint", "Your chats are kept in this browser, and listed here."));
  }

  node.addEventListener("click", ({ target }) => target.closest("a") && open(false));
  open(false);
  return { node, bar: h("div.chat-bar", toggle, fresh()), update };
}
