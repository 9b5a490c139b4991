// The builds of one image or template, and the log of the chosen one.

import { ApiError, get, getPage, path, pause } from "../lib/api.js";
import { fill, h, output } from "../lib/dom.js";
import { relativeTime, status } from "../lib/format.js";
import { followRoute, link } from "../lib/route.js";
import { empty, failure, load, loading } from "../lib/states.js";

const POLL_SECONDS = 2;
const MAX_PIECES = 200; // of a longer log, the oldest are taken off the page
const UNFINISHED = ["queued", "waiting", "building"];

export function imagePage({ id, signal }) {
  const findBuilds = async () => {
    const image = (await get("/images", {}, signal)).find((each) => each.name === id);
    if (!image) throw new ApiError(404, `This team has no image ${id}.`);
    return image.builds.map(({ version, state, queuedAt }) => ({
      id: version,
      state,
      time: queuedAt,
      notes: version === image.current ? ["released"] : [],
    }));
  };
  const readLog = (version, offset, reading) => get(path`/images/${id}/builds/${version}/logs`, { offset }, reading);
  return buildsPage(["images", id], findBuilds, readLog, signal);
}

export function templatePage({ id, signal }) {
  const findBuilds = async () => {
    const { items } = await getPage(path`/templates/${id}/builds`, {}, signal);
    return items.map((build) => ({ id: build.buildID, state: build.status, time: build.createdAt, notes: build.tags }));
  };
  const readLog = async (build, offset, reading) => {
    const reply = await get(path`/templates/${id}/builds/${build}/status`, { logsOffset: offset }, reading);
    const lines = reply.logEntries.map((entry) => entry.message);
    return { lines, nextOffset: offset + lines.length, state: reply.status, error: reply.reason?.message };
  };
  return buildsPage(["templates", id], findBuilds, readLog, signal);
}

function buildsPage(parts, findBuilds, readLog, signal) {
  const title = h("h1", {}, h("a", { href: link(["images"]) }, "Images"), h("span", {}, parts[1]));
  const body = load(signal, async () => {
    const builds = await findBuilds();
    if (!builds.length) return empty("No builds yet");
    const states = builds.map((build) => h("span", {}, status(build.state)));
    const links = builds.map((build, index) => {
      const notes = build.notes.map((note) => h("span", { class: "note" }, note));
      return h(
        "a",
        { href: link([...parts, build.id]) },
        h("code", {}, build.id),
        h("span", {}, states[index], relativeTime(build.time), notes),
      );
    });
    const pane = h("section", { class: "stack", "aria-label": "Build log" });
    followRoute(signal, (route, showing) => {
      const chosen = Math.max(
        0,
        builds.findIndex((build) => build.id === route.parts[2]),
      );
      links.forEach((each, index) => (each.ariaCurrent = index === chosen ? "page" : null));
      fill(
        pane,
        buildLog((offset) => readLog(builds[chosen].id, offset, showing), states[chosen], showing),
      );
    });
    return h("div", { class: "builds" }, h("nav", { class: "card", "aria-label": "Builds" }, links), pane);
  });
  return [h("div", { class: "heading" }, title), body];
}

/** Return a log that fills as it is read, and follows a build that is under way. */
function buildLog(read, state, signal) {
  const [log, footer] = [h("pre", { class: "card log", tabindex: 0 }), h("div", { class: "stack" }, loading())];
  let offset = 0;
  const follow = async () => {
    try {
      for (;;) {
        const page = await read(offset);
        offset = page.nextOffset;
        fill(state, status(page.state));
        if (page.lines.length) {
          append(log, page.lines);
        } else if (UNFINISHED.includes(page.state)) {
          fill(footer, h("p", { class: "live" }, "Live"));
          await pause(POLL_SECONDS, signal);
        } else {
          return fill(
            footer,
            page.error ? h("p", { class: "problem" }, page.error) : !offset && empty("This build has no log"),
          );
        }
      }
    } catch (error) {
      fill(footer, failure(error, follow));
    }
  };
  follow();
  return [log, footer];
}

function append(log, lines) {
  const isAtEnd = log.scrollTop + log.clientHeight >= log.scrollHeight - 2;
  log.append(
    h(
      "span",
      {},
      lines.map((line) => (line.startsWith("==>") ? h("b", {}, `${line}\n`) : output(`${line}\n`))),
    ),
  );
  if (log.children.length > MAX_PIECES) log.firstChild.remove();
  if (isAtEnd) log.scrollTop = log.scrollHeight;
}
