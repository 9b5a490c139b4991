// The images that the team may use, and the templates that it has built.

import { getPage } from "../lib/api.js";
import { h, row, table } from "../lib/dom.js";
import { bytes, relativeTime, status } from "../lib/format.js";
import { link } from "../lib/route.js";
import { empty, paged } from "../lib/states.js";

export function imagesPage({ signal }) {
  const section = (path, headings, render, ifEmpty) => {
    const list = h("tbody", { class: "images" });
    return paged({
      signal,
      list,
      render,
      ifEmpty,
      frame: table(headings, list),
      fetchPage: (nextToken) => getPage(path, { nextToken }, signal),
    });
  };
  const noImages = empty("No images", "The stack file gives this team none.");
  const noTemplates = empty(
    "No templates",
    "Those that your team builds with ",
    h("code", {}, "Template.build"),
    " are listed here.",
  );
  return [
    h("div", { class: "heading" }, h("h1", {}, "Images")),
    section("/images", ["Image", "Last build", "Released version", "Queued", "Runs"], imageRow, noImages),
    h("div", { class: "heading" }, h("h2", {}, "Templates")),
    section("/v2/templates", ["Template", "Last build", "Size", "Updated", "Runs"], templateRow, noTemplates),
  ];
}

function imageRow({ name, current, held, pinned, builds: [last] }) {
  const chosenBy = pinned ? "pinned" : held && "held";
  return row(
    h("a", { class: "name", href: link(["images", name]) }, name),
    last && status(last.state),
    current ? [h("code", {}, current), chosenBy && h("span", { class: "note" }, chosenBy)] : "None yet",
    last && relativeTime(last.queuedAt),
    runsOf(name),
  );
}

function templateRow({ names: [name], buildStatus, cpuCount, memoryMB, updatedAt }) {
  const size = `${cpuCount} CPU · ${bytes(memoryMB * 2 ** 20)}`;
  return row(
    h("a", { class: "name", href: link(["templates", name]) }, name),
    status(buildStatus),
    size,
    relativeTime(updatedAt),
    runsOf(name),
  );
}

function runsOf(image) {
  return h("a", { href: link(["runs"], { image }), "aria-label": `Runs of ${image}` }, "See runs");
}
