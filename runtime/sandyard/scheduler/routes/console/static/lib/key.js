// Keeps the API key in this tab's session storage: never in a cookie, which workspaces' pages on the same site could
// make use of, nor in a URL. A new tab asks the open ones for it.

const NAME = "sandyard-key";
const otherTabs = new BroadcastChannel(NAME);
let hasAsked = false;
let changed = () => {};

export function getKey() {
  return sessionStorage.getItem(NAME);
}

export function setKey(key) {
  sessionStorage.setItem(NAME, key);
}

/** Ask the other tabs for their key. `onKeyChange` says if one answers. */
export function askOtherTabs() {
  hasAsked = true;
  otherTabs.postMessage({ wantsKey: true });
}

/** Forget the key in every tab that has it. `reason` is shown on the sign-in page. */
export function signOut(reason) {
  otherTabs.postMessage({ forget: getKey(), reason });
  forget(reason);
}

/** Call `listener` when another tab has given its key, or with the reason when the key has been forgotten. */
export function onKeyChange(listener) {
  changed = listener;
}

function forget(reason) {
  hasAsked = false;
  sessionStorage.removeItem(NAME);
  changed(reason);
}

otherTabs.addEventListener("message", ({ data }) => {
  if (data.wantsKey && getKey()) otherTabs.postMessage({ key: getKey() });
  if (data.forget && data.forget === getKey()) forget(data.reason);
  if (data.key && hasAsked && !getKey()) {
    setKey(data.key);
    changed();
  }
});
