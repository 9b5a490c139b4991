// The loading, empty and error states that every page shares.

import { fill, h } from "./dom.js";

export function loading(text = "Loading") {
  return h("div", { class: "state loading", role: "status" }, h("span", { class: "spinner" }), `${text}…`);
}

export function empty(title, ...advice) {
  return h("div", { class: "state empty" }, h("h2", {}, title), advice.length > 0 && h("p", {}, advice));
}

export function failure(error, retry) {
  const title = error.status === 404 ? "Not found" : "That did not work";
  const again = retry && h("button", { onclick: retry }, "Try again");
  return h("div", { class: "state failure", role: "alert" }, h("h2", {}, title), h("p", {}, error.message), again);
}

/** Return an element that shows a loading state, and then what `build` returns or why it failed. */
export function load(signal, build, text) {
  const element = h("div", { class: "stack" });
  const attempt = async () => {
    fill(element, loading(text));
    try {
      fill(element, await build());
    } catch (error) {
      if (!signal.aborted) fill(element, failure(error, attempt));
    }
  };
  attempt();
  return element;
}

/**
 * Return an element that shows a list a page at a time.
 *
 * `fetchPage(token)` gives `{items, nextToken}`, and `render` makes each item into a child of `list`. `frame` is shown
 * once there are items, and `ifEmpty` if there are none at all.
 */
export function paged({ signal, fetchPage, render, list, frame = list, ifEmpty, text }) {
  const footer = h("div", { class: "more", tabindex: -1 });
  const element = h("div", { class: "stack" }, footer);
  const next = async (token) => {
    if (footer.contains(document.activeElement)) footer.focus({ preventScroll: true });
    fill(footer, loading(text));
    try {
      const { items, nextToken } = await fetchPage(token);
      if (!items.length && nextToken) return next(nextToken); // a filter may leave a page empty
      list.append(...items.map(render));
      if (list.children.length && !element.contains(frame)) footer.before(frame);
      const more = nextToken && h("button", { onclick: () => next(nextToken) }, "Show more");
      fill(footer, list.children.length ? more : ifEmpty);
    } catch (error) {
      if (!signal.aborted)
        fill(
          footer,
          failure(error, () => next(token)),
        );
    }
  };
  next(null);
  return element;
}
