// What the server holds, for every view. Nothing is asked while the tab is hidden.

import { json } from "./api.js";

const SOON_MS = 2000;
const SELDOM_MS = 15000;

export const server = {
  /** `connecting`, `starting` (the model of `serve -m` is loading), `ready` or `away`. */
  phase: "connecting",
  problem: "",
  /** False under `serve -m`, which neither pulls nor unloads. */
  keepsStore: false,
  /** What `stoker/key` says of this page. Its `owner` is `local` if the server has no key. */
  caller: { manages: true },
  get manages() {
    return this.keepsStore && this.caller.manages;
  },
  models: [],
  loaded: [],
};

const listeners = [];
let isWatched = false;
let latest = 0;
let timer;

export function onChange(listener) {
  listeners.push(listener);
}

export function watchClosely(wanted) {
  isWatched = wanted;
  refresh({ listing: true });
}

export function statusOf(model) {
  return server.loaded.find((status) => status.id === model.digest);
}

export function can(model, capability) {
  return Boolean(model?.capabilities?.includes(capability));
}

/** The `listing` of stored models reads files, so polls leave it out. */
export async function refresh({ listing = false } = {}) {
  clearTimeout(timer);
  const turn = ++latest;
  const found = await look(listing || server.phase !== "ready");
  // An overtaken answer may still hold the only listing.
  if (turn === latest) Object.assign(server, found);
  else if (found.models) Object.assign(server, { models: found.models, caller: found.caller });
  for (const listener of listeners) listener();
  if (turn !== latest || document.hidden) return;
  timer = setTimeout(refresh, isWatched || server.phase !== "ready" ? SOON_MS : SELDOM_MS);
}

async function look(listing) {
  const found = { phase: "ready", problem: "" };
  try {
    found.loaded = (await json("stoker/ps")).models;
    if (listing) found.caller = await json("stoker/key");
    if (listing) found.models = (await json("api/tags")).models;
    if (server.phase !== "ready") found.keepsStore = (await json("props")).role === "router";
    return found;
  } catch (error) {
    if (error.status === 503 && found.loaded) return { ...found, phase: "starting" };
    return { phase: "away", problem: error.message, loaded: [] };
  }
}

document.addEventListener("visibilitychange", () => document.hidden || refresh({ listing: true }));
