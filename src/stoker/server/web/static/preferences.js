// Small values that the browser keeps. Where it refuses to, they last until a reload.

const FORMAT = 1;
const known = new Map();

export function recall(name) {
  return known.get(name) ?? read("sessionStorage", name) ?? read("localStorage", name);
}

export function remember(name, value, { forThisTab = false } = {}) {
  known.set(name, value);
  try {
    for (const storage of [sessionStorage, localStorage]) storage.removeItem(keyOf(name));
    (forThisTab ? sessionStorage : localStorage).setItem(keyOf(name), JSON.stringify(value));
  } catch {
    // Storage is blocked or full.
  }
}

function read(storage, name) {
  try {
    return JSON.parse(window[storage].getItem(keyOf(name)));
  } catch {
    return null;
  }
}

/** Servers behind one proxy share an origin, and differ in their paths. */
function keyOf(name) {
  return `stoker:${FORMAT}:${location.pathname}:${name}`;
}
