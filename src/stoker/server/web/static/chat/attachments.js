// The images and text files of a message. A message is `{ prompt, images, files }`.

import { h } from "../dom.js";
import { bytes } from "../format.js";
import { icon } from "../widgets.js";

const LONGEST_SIDE = 2048;
const MOST_TEXT_BYTES = 2 ** 20;

export function isImage({ type }) {
  return type.startsWith("image/") && type !== "image/svg+xml";
}

/** A data: URL of a type that every engine reads, upright, and without the camera's metadata. */
export async function readImage(file) {
  const picture = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is no image that this browser can read. Use PNG, JPEG or WebP.`);
  });
  const scale = Math.min(LONGEST_SIDE / Math.max(picture.width, picture.height), 1);
  const canvas = document.createElement("canvas");
  canvas.width = Math.ceil(picture.width * scale);
  canvas.height = Math.ceil(picture.height * scale);
  const context = canvas.getContext("2d");
  context.fillStyle = "white"; // The engine ignores transparency, which would turn black.
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.drawImage(picture, 0, 0, canvas.width, canvas.height);
  picture.close();
  return canvas.toDataURL(file.type === "image/png" ? "image/png" : "image/jpeg", 0.92);
}

export async function readText(file) {
  const { name, size } = file;
  if (size > MOST_TEXT_BYTES) throw new Error(`${name} is over ${bytes(MOST_TEXT_BYTES)}. Attach a part of it.`);
  const data = new Uint8Array(await file.arrayBuffer());
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[data.subarray(0, 2)] ?? "utf-8";
  try {
    const text = new TextDecoder(encoding, { fatal: true }).decode(data);
    if (!/\0|^%PDF-/.test(text)) return { name, text: text.replaceAll("\r\n", "\n") };
  } catch {
    // It is not text in that encoding.
  }
  throw new Error(`${name} is neither an image nor text. Save it as plain text in UTF-8.`);
}

/** What the model reads: each file in a code block under its name, and then the prompt. */
export function textOf({ prompt, files }) {
  const quoted = ({ name, text }) => {
    const longest = (text.match(/`+/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
    const fence = "`".repeat(longest + 1);
    return `${name}:\n${fence}\n${text.replace(/\n$/, "")}\n${fence}`;
  };
  return [...files.map(quoted), prompt].filter(Boolean).join("\n\n");
}

export function fileLabel({ name }) {
  return h("span.file", { title: name }, icon("file"), h("span", name));
}
