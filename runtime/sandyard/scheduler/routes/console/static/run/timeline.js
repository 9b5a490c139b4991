// A run's trace as a timeline. It reads a page at a time, from the start or from the end, and follows a live run.

import { isTemporary, path, pause, request } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { empty, failure, loading } from "../lib/states.js";
import { commandRow, eventRow } from "./events.js";

const PAGE = 200;
const POLL_SECONDS = 1.5;
const MAX_FOLLOWED_ROWS = 3000; // past these, a live run waits for a click
const GROUPS = { commands: "Commands", files: "Files", network: "Network", denials: "Denials", input: "Input" };

export function timelineTab({ watched, signal }) {
  const view = h("div", { class: "stack", "data-hidden": "input" });
  const toggles = Object.entries(GROUPS).map(([value, title]) =>
    h("label", { class: "toggle" }, h("input", { type: "checkbox", value, checked: value !== "input" }), title),
  );
  const hide = () => {
    view.dataset.hidden = [...filter.querySelectorAll("input:not(:checked)")].map((input) => input.value).join(" ");
  };
  const filter = h("div", { class: "chips", role: "group", "aria-label": "Show", onchange: hide }, toggles);
  let reading;
  const open = (fromEnd) => {
    reading?.abort();
    reading = new AbortController();
    fill(view, new Timeline(watched, AbortSignal.any([signal, reading.signal]), () => open(true)).open(fromEnd));
  };
  open(false);
  const jumps = [
    h("button", { onclick: () => open(false) }, "↑ Oldest"),
    h("button", { onclick: () => open(true) }, "↓ Newest"),
  ];
  return [
    h("div", { class: "toolbar" }, filter, h("div", { class: "actions", role: "group", "aria-label": "Go to" }, jumps)),
    view,
  ];
}

/** One unbroken stretch of a trace, which can grow at both ends. */
class Timeline {
  #commands = new Map(); // by id: {start, end, row}
  #above = h("div", { class: "more" });
  #list = h("ol", { class: "timeline" });
  #below = h("div", { class: "more", tabindex: -1 });

  constructor(watched, signal, jumpToEnd) {
    Object.assign(this, { watched, signal, jumpToEnd });
  }

  open(fromEnd) {
    this.#readOn(fromEnd ? { before: "end" } : {});
    return [this.#above, this.#list, this.#below];
  }

  async #fetch(query) {
    const reply = await request("GET", path`/sandboxes/${this.watched.id}/trace`, {
      query: { limit: PAGE, ...query },
      signal: this.signal,
    });
    const events = (await reply.text())
      .split("\n")
      .filter(Boolean)
      .map((line) => ({ fields: {}, ...JSON.parse(line) }));
    const [next, previous, state] = ["x-next-token", "x-previous-token", "x-trace-state"].map((name) =>
      reply.headers.get(name),
    );
    return { events, next, previous, state };
  }

  /** Add a page at the end. Go on by itself while the run is live, and otherwise wait for a click. */
  async #readOn(query) {
    if (this.#below.contains(document.activeElement)) this.#below.focus({ preventScroll: true });
    fill(this.#below, loading());
    let isLive = false;
    while (!this.signal.aborted) {
      try {
        const page = await this.#fetch(query);
        const shouldScroll = query.before || (isLive && page.events.length && this.#isAtEnd());
        if (query.before) this.#offerEarlier(page.previous);
        this.#list.append(...this.#rows(page.events));
        query = { after: page.next };
        const isFull = page.events.length > 0 && this.#list.children.length > MAX_FOLLOWED_ROWS;
        isLive = !isFull && (page.state === "waiting" || (isLive && page.state === "more"));
        fill(this.#below, this.#footer(page.state, isLive, query));
        if (shouldScroll) this.#below.scrollIntoView({ block: "end" });
        if (!isLive) return;
        if (page.state === "more") continue;
      } catch (error) {
        if (!(isLive && isTemporary(error)))
          return fill(
            this.#below,
            failure(error, () => this.#readOn(query)),
          );
        fill(this.#below, loading("Reconnecting"));
      }
      await pause(POLL_SECONDS, this.signal).catch(() => {});
    }
  }

  #footer(state, isLive, query) {
    if (isLive) {
      const isPaused = this.watched.run.state === "paused";
      return h(
        "p",
        { class: isPaused ? "muted" : "live" },
        isPaused ? "The workspace is paused." : "Live. New events show within a few seconds.",
      );
    }
    if (state === "complete")
      return (
        !this.#list.children.length &&
        empty("This run has no trace", "Its host was lost before it recorded anything, or the trace has expired.")
      );
    return [
      h("button", { onclick: () => this.#readOn(query) }, "Show more"),
      h("button", { onclick: this.jumpToEnd }, "Skip to the end"),
    ];
  }

  #offerEarlier(before) {
    const read = async () => {
      fill(this.#above, loading());
      try {
        const page = await this.#fetch({ before });
        this.#list.prepend(...this.#rows(page.events));
        this.#offerEarlier(page.previous);
      } catch (error) {
        fill(this.#above, failure(error, read));
      }
    };
    fill(this.#above, before && h("button", { onclick: read }, "Show earlier"));
  }

  #isAtEnd() {
    return this.#below.checkVisibility() && this.#below.getBoundingClientRect().top < innerHeight;
  }

  /** Return the new rows for a page's events. A command's end joins the row of its start, wherever that is. */
  #rows(events) {
    const added = [];
    const touched = new Set();
    for (const event of events) {
      if (event.kind === "port") this.watched.ports.add(event.fields.port);
      if (event.kind !== "command" && event.kind !== "command_exit") {
        added.push({ row: eventRow(event) });
        continue;
      }
      const id = event.fields.command;
      const command = this.#commands.get(id) ?? {};
      if (event.kind === "command" || !this.#commands.has(id)) added.push(command);
      command[event.kind === "command" ? "start" : "end"] = event;
      this.#commands.set(id, command);
      touched.add(command);
    }
    for (const command of touched) {
      const row = commandRow(command.start, command.end);
      command.row?.replaceWith(row);
      command.row = row;
    }
    return added.map(({ row }) => row);
  }
}
