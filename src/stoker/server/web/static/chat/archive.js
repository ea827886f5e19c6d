// Chats are kept in the browser, in IndexedDB since images outgrow localStorage.

const FORMAT = 1;
const STORE = "chats";
let database;

export function savedChats() {
  return transact("readonly", (store) => store.getAll());
}

export function savedChat(id) {
  return transact("readonly", (store) => store.get(id));
}

/** Stores what `revise` makes of the stored chat, or deletes it for null, with no other tab in between. */
export async function reviseChat(id, revise) {
  let revised;
  await transact("readwrite", (store) => {
    const request = store.get(id);
    request.onsuccess = () => {
      revised = revise(request.result);
      if (revised) store.put(revised);
      else store.delete(id);
    };
    return request;
  });
  return revised;
}

async function transact(mode, act) {
  database ??= open();
  const transaction = (await database).transaction(STORE, mode);
  const request = act(transaction.objectStore(STORE));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

function open() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open(`stoker:${location.pathname}`, FORMAT);
    request.onupgradeneeded = () => request.result.createObjectStore(STORE, { keyPath: "id" });
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}
