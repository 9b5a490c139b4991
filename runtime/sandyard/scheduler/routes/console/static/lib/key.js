// Keeps the API key in this tab's session storage: never in a cookie, which workspaces' pages on the same site could
// make use of, nor in a URL. A new tab asks the open ones for it.

const NAME = "sandyard-key";
const ANSWER_MS = 150;
const otherTabs = new BroadcastChannel(NAME);
let signedOut = () => {};

export function getKey() {
  return sessionStorage.getItem(NAME);
}

export function setKey(key) {
  sessionStorage.setItem(NAME, key);
}

/** Return the key of this tab or of another, or null. */
export async function findKey() {
  if (!getKey()) {
    const listening = AbortSignal.timeout(ANSWER_MS);
    await new Promise((resolve) => {
      listening.addEventListener("abort", resolve);
      otherTabs.addEventListener("message", ({ data }) => data.key && resolve(setKey(data.key)), { signal: listening });
      otherTabs.postMessage({ wantsKey: true });
    });
  }
  return getKey();
}

/** Forget the key in every tab that has it. `reason` is shown on the sign-in page. */
export function signOut(reason) {
  otherTabs.postMessage({ forget: getKey(), reason });
  forget(reason);
}

export function onSignOut(listener) {
  signedOut = listener;
}

function forget(reason) {
  sessionStorage.removeItem(NAME);
  signedOut(reason);
}

otherTabs.addEventListener("message", ({ data }) => {
  if (data.wantsKey && getKey()) otherTabs.postMessage({ key: getKey() });
  if (data.forget && data.forget === getKey()) forget(data.reason);
});
