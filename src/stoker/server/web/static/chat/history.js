// The list of earlier chats, from which they are opened, renamed, exported and deleted.

import { h, patch } from "../dom.js";
import { ask, button, confirmDeletion, field, icon, iconButton } from "../widgets.js";
import { textOf } from "./attachments.js";
import { titleOf } from "./chats.js";

const KEPT_MS = 60_000;

export function historyView(chats) {
  let currentId;
  const list = h("ul");
  const search = h("input", { type: "search", placeholder: "Search", "aria-label": "Search the chats", oninput: draw });
  const everything = button("Export all", () => exportAll(chats.all), "quiet");
  const fresh = () => h("a.button.plain", { href: "#chat/new" }, icon("add"), "New chat");
  const node = h("aside.history", { "aria-label": "Chats" }, fresh(), search, list, everything);
  const toggle = iconButton("history", "Earlier chats", () => open(!node.classList.contains("open")));
  const bar = h("div.chat-bar", toggle, fresh());

  function open(isOpen) {
    toggle.ariaExpanded = node.classList.toggle("open", isOpen);
  }

  function entry(chat) {
    const title = titleOf(chat);
    // A row outlives changes to its chat, and may outlive the chat while a dialog is open.
    const withChat = (act) => chats.find(chat.id) && act(chats.find(chat.id));
    const rename = async () => {
      const input = h("input", { name: "title", value: title, maxlength: 200, onfocus: () => input.select() });
      const answer = await ask({ title: "Rename this chat", body: field("Title", input), action: "Rename" });
      if (answer) withChat((latest) => chats.amend(latest, () => ({ title: answer.get("title").trim() })));
    };
    const remove = async () => {
      if (await confirmDeletion("Delete this chat?", title)) chats.remove(chat);
    };
    return h(
      "li",
      h("a", { href: `#chat/${chat.id}`, title, "aria-current": chat.id === currentId && "true" }, title),
      iconButton("edit", `Rename the chat ${title}`, rename),
      iconButton("pull", `Export the chat ${title}`, () => withChat(exportChat)),
      iconButton("remove", `Delete the chat ${title}`, remove),
    );
  }

  function draw() {
    const { all } = chats;
    const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const found = words.length ? all.filter((chat) => holds(chat, words)) : all;
    const hint = all.length ? "No chat has those words." : "Your chats are kept in this browser, and listed here.";
    patch(list, found.length ? found.map(entry) : h("li.hint", hint));
    search.hidden = everything.hidden = !all.length;
  }

  function update({ id }) {
    currentId = id;
    draw();
  }

  for (const part of [node, bar]) part.addEventListener("click", ({ target }) => target.closest("a") && open(false));
  open(false);
  return { node, bar, update };
}

function holds({ title = "", turns }, words) {
  const texts = turns.flatMap(({ prompt, reply, files }) => [prompt, reply, ...files.map(({ name }) => name)]);
  const text = [title, ...texts].join("\n").toLowerCase();
  return words.every((word) => text.includes(word));
}

function exportChat(chat) {
  const section = (heading, ...parts) => (parts.some(Boolean) ? [`## ${heading}`, ...parts] : []);
  const quoted = (text) => text && text.replace(/^/gm, "> ");
  const turns = chat.turns.flatMap((turn) => [
    ...section("You", textOf(turn), ...turn.images.map((address) => `![An attached image](${address})`)),
    ...section(turn.model, quoted(turn.thinking.trim()), turn.reply),
  ]);
  const title = titleOf(chat).replace(/\s+/g, " ");
  const parts = [`# ${title}`, ...section("System message", chat.settings.system), ...turns];
  download(`${title}.md`, "text/markdown", `${parts.filter(Boolean).join("\n\n")}\n`);
}

function exportAll(chats) {
  download("stoker-chats.json", "application/json", JSON.stringify({ format: 1, chats }, null, 2));
}

function download(name, type, text) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), KEPT_MS);
}
