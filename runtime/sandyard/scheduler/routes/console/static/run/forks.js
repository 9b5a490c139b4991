// The tree of forks that a run belongs to, from its oldest ancestor down.

import { get, getPage, path } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { relativeTime, runStatus } from "../lib/format.js";
import { link } from "../lib/route.js";
import { empty, failure, load } from "../lib/states.js";
import { metadataChips } from "../pages/runs.js";

const MAX_ANCESTORS = 50;
const PAGE = 50;
// Finding a run's forks takes a request. Past this many, they are found on a click.
const MAX_REQUESTS = 30;

export function forksTab({ watched, signal }) {
  return load(signal, async () => {
    const line = await ancestry(watched.run, signal);
    const root = await new Tree(line, signal).node(line[0]);
    if (!root.querySelector("li"))
      return empty("No forks", "Forks of this run, and workspaces made from its snapshots, are shown here.");
    const asList = h("a", { href: link(["runs"], { parent: watched.id }) }, "List this run's forks, with filters");
    return [h("ul", { class: "card tree" }, root), h("p", {}, asList)];
  });
}

/** Return a run and its ancestors, oldest first, as far as their traces are still kept. */
async function ancestry(run, signal) {
  const line = [run];
  while (line[0].parentID && line.length < MAX_ANCESTORS) {
    try {
      line.unshift(await get(path`/runs/${line[0].parentID}`, {}, signal));
    } catch (error) {
      if (error.status !== 404) throw error;
      break;
    }
  }
  return line;
}

class Tree {
  #requests = 0;

  constructor(line, signal) {
    Object.assign(this, { line, signal });
  }

  /** Return a run's item, with its forks. Of its metadata, only what differs from its parent's is shown. */
  async node(run, parent) {
    const id = run.sandboxID;
    const own = Object.entries(run.metadata).filter(([key, value]) => parent?.metadata[key] !== value);
    const label = h(
      "div",
      { class: "node", "aria-current": id === this.line.at(-1).sandboxID && "true" },
      h("a", { class: "id", href: link(["runs", id]) }, id),
      runStatus(run),
      metadataChips(Object.fromEntries(own)),
      relativeTime(run.startedAt),
    );
    const forks = h("ul");
    const isInLine = this.line.some((each) => each.sandboxID === id);
    if (isInLine || this.#requests++ < MAX_REQUESTS) fill(forks, await this.#forks(run));
    else
      fill(
        forks,
        this.#button("Find its forks", () => this.#forks(run)),
      );
    return h("li", {}, label, forks);
  }

  /** Return the items of a page of a run's forks. The one that leads to the current run is always on the first. */
  async #forks(run, token) {
    const query = { parent: run.sandboxID, order: "asc", limit: PAGE };
    let page = { items: [], nextToken: token };
    do page = await getPage("/runs", { ...query, nextToken: page.nextToken }, this.signal);
    while (!page.items.length && page.nextToken);
    const inLine = this.line.find((each) => each.parentID === run.sandboxID);
    const others = page.items.filter((each) => each.sandboxID !== inLine?.sandboxID);
    const shown = inLine && !token ? [inLine, ...others] : others;
    shown.sort((a, b) => Date.parse(a.startedAt) - Date.parse(b.startedAt));
    const items = await Promise.all(shown.map((each) => this.node(each, run)));
    return page.nextToken ? [...items, this.#button("Show more", () => this.#forks(run, page.nextToken))] : items;
  }

  #button(text, find) {
    const onclick = () =>
      find().then(
        (items) => item.replaceWith(...items),
        (error) => fill(item, failure(error, onclick)),
      );
    const item = h("li", {}, h("button", { class: "quiet", onclick }, text));
    return item;
  }
}
