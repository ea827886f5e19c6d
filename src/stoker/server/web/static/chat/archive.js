// Chats are kept in the browser, in IndexedDB since images outgrow localStorage.

const FORMAT = 1;
const STORE = "chats";
let database;

/** The newest first. */
export async function savedChats() {
  const chats = await transact("readonly", (store) => store.getAll());
  return chats.sort((one, other) => other.changed - one.changed);
}

export function saveChat(chat) {
  return transact("readwrite", (store) => store.put(chat));
}

export function deleteChat(chat) {
  return transact("readwrite", (store) => store.delete(chat.id));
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
