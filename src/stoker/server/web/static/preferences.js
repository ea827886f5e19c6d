// Small values that the browser keeps. Where it refuses to, they last until a reload.

const FORMAT = 1;
const unstored = new Map();
const changes = new EventTarget();

export function recall(name) {
  return unstored.get(name) ?? read("sessionStorage", name) ?? read("localStorage", name);
}

/** Null forgets it. */
export function remember(name, value, { forThisTab = false } = {}) {
  unstored.delete(name);
  try {
    const [kept, other] = forThisTab ? [sessionStorage, localStorage] : [localStorage, sessionStorage];
    other.removeItem(keyOf(name));
    if (value === null) kept.removeItem(keyOf(name));
    else kept.setItem(keyOf(name), JSON.stringify(value));
  } catch {
    unstored.set(name, value); // Storage is blocked or full.
  }
  changes.dispatchEvent(new Event(keyOf(name)));
}

/** Calls `listener` when this tab or another changes the value. */
export function onRemembered(name, listener) {
  changes.addEventListener(keyOf(name), () => listener());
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

addEventListener("storage", ({ key }) => changes.dispatchEvent(new Event(key)));
