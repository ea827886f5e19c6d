// What the server holds, for every view. Nothing is asked while the tab is hidden.

import { json } from "./api.js";
import { shortName } from "./format.js";
import { onRemembered } from "./preferences.js";
import { notice } from "./widgets.js";

const SOON_MS = 2000;
const SELDOM_MS = 5000;
const AWAY = "The server does not answer. Check that `stoker serve` is running.";

export const server = {
  /** `connecting`, `starting` (the model of `serve -m` is loading), `ready` or `away`. */
  phase: "connecting",
  problem: "",
  /** False under `serve -m`, which neither pulls nor unloads. */
  keepsStore: false,
  /** What this page may do. Its `owner` is `local` if the server has no key. */
  caller: { manages: false },
  get manages() {
    return this.keepsStore && this.caller.manages;
  },
  /** Each has the `status` of its engine, which is one of `loaded`, or null. */
  models: [],
  loaded: [],
};

const listeners = [];
const awaitingReturn = [];
let isWatched = false;
let latest = 0;
let timer;

export function onChange(listener) {
  listeners.push(listener);
}

export function watchClosely(wanted) {
  isWatched = wanted;
  refresh();
}

export function can(model, capability) {
  return Boolean(model?.capabilities.includes(capability));
}

/** Leaves out the registry and the owner, unless only they tell two models apart. */
export function labelOf(name) {
  const last = (whole) => shortName(whole.slice(whole.lastIndexOf("/") + 1));
  const isAmbiguous = server.models.some((other) => other.name !== name && last(other.name) === last(name));
  return isAmbiguous ? shortName(name) : last(name);
}

/** A notice of the error. If an outage caused it, it goes when that ends, and `retry` is called. */
export function failure(error, retry) {
  const node = notice("fault", error.message);
  if (error.isOutage) {
    awaitingReturn.push(() => {
      if (!node.isConnected) return;
      node.remove();
      retry?.();
    });
    refresh();
  }
  return node;
}

export async function refresh() {
  clearTimeout(timer);
  const turn = ++latest;
  const found = await look();
  if (turn !== latest) return;
  const isBack = server.phase === "away" && found.phase !== "away";
  Object.assign(server, found);
  if (!document.hidden) timer = setTimeout(refresh, isWatched || server.phase !== "ready" ? SOON_MS : SELDOM_MS);
  if (isBack) for (const resume of awaitingReturn.splice(0)) resume();
  for (const listener of listeners) listener();
}

async function look() {
  try {
    const { is_starting: isStarting, keeps_store: keepsStore, ...rest } = await json("stoker/overview");
    return { phase: isStarting ? "starting" : "ready", problem: "", keepsStore, ...rest };
  } catch (error) {
    const models = server.models.map((model) => ({ ...model, status: null }));
    return { phase: "away", problem: error.isOutage ? AWAY : error.message, models, loaded: [] };
  }
}

document.addEventListener("visibilitychange", () => document.hidden || refresh());
addEventListener("focus", refresh);
onRemembered("key", refresh);
