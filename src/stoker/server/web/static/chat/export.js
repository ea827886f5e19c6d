// Saves chats as files.

import { h } from "../dom.js";
import { textOf } from "./attachments.js";
import { titleOf } from "./chats.js";

const KEPT_MS = 60_000;

export function exportChat(chat) {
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

export function exportAll(chats) {
  download("stoker-chats.json", "application/json", JSON.stringify({ format: 1, chats }, null, 2));
}

function download(name, type, text) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), KEPT_MS);
}
