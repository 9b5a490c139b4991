// The files that a run added, changed and removed. It reads on demand, since that checkpoints a running workspace.

import { get, path } from "../lib/api.js";
import { fill, h, select } from "../lib/dom.js";
import { bytes, plural } from "../lib/format.js";
import { empty, paged } from "../lib/states.js";
import { diffLines, parseDiff } from "./diff.js";

const PAGE = 100;
const MAX_OPEN_LINES = 300; // a longer diff starts folded
const TONES = { added: "good", removed: "bad" };
const OMITTED = {
  binary: "This file is not text.",
  too_large: "This file is too large to compare.",
  secret: "This file may hold a secret, so its content is not shown.",
  git: "This file is git's own.",
  total_size: "There are too many changes to compare them all. Choose a folder.",
};

export function changesTab({ watched, signal }) {
  const [results, total] = [h("div"), h("p", { class: "muted", role: "status" })];
  let reading;
  const compare = (event) => {
    event?.preventDefault();
    reading?.abort();
    reading = new AbortController();
    fill(total);
    const query = Object.fromEntries(new FormData(form));
    fill(results, listOfChanges(watched.id, query, total, AbortSignal.any([signal, reading.signal])));
  };
  const form = h(
    "form",
    { class: "filters", onsubmit: compare },
    h("label", { class: "field wide" }, h("span", {}, "Folder"), h("input", { name: "path", placeholder: "/" })),
    h(
      "label",
      { class: "field" },
      h("span", {}, "Leave out"),
      h("input", { name: "exclude", value: ".git,__pycache__" }),
    ),
    select("Since", "since", [
      ["image", "The image"],
      ["start", "Its start"],
    ]),
    h("button", {}, "Compare"),
  );
  compare();
  return [form, total, results];
}

function listOfChanges(id, query, total, signal) {
  const ifEmpty = empty("No file has changed");
  const fetchPage = async (nextToken) => {
    try {
      const page = await get(path`/sandboxes/${id}/changes`, { ...query, limit: PAGE, nextToken }, signal);
      fill(total, page.total > 0 && plural(page.total, "change"));
      return { items: page.changes, nextToken: page.nextToken };
    } catch (error) {
      if (error.status !== 410) throw error;
      fill(ifEmpty, [...empty("Its disk was not kept", error.message).children]);
      return { items: [] };
    }
  };
  return paged({
    signal,
    fetchPage,
    ifEmpty,
    list: h("div", { class: "changes" }),
    render: change,
    text: "Comparing the disks",
  });
}

function change(entry) {
  const lines = parseDiff(entry.diff ?? "");
  const count = (kind, sign) => {
    const found = lines.filter((line) => line.kind === kind).length;
    return found > 0 && h("span", { class: kind }, `${sign}${found}`);
  };
  const heading = [
    h("span", { class: `badge ${TONES[entry.status] ?? "warn"}` }, entry.status),
    h("code", {}, entry.oldPath && `${entry.oldPath} → `, entry.path),
    h("span", { class: "counts" }, describe(entry), count("added", "+"), count("removed", "−")),
  ];
  if (!lines.length && !entry.omitted) return h("div", { class: "card change" }, h("div", { class: "file" }, heading));
  const isOpen = lines.length > 0 && lines.length <= MAX_OPEN_LINES;
  const details = h("details", { class: "card change", open: isOpen }, h("summary", { class: "file" }, heading));
  const body = () =>
    lines.length ? diffLines(lines) : h("p", { class: "muted" }, OMITTED[entry.omitted] ?? entry.omitted);
  details.addEventListener("toggle", () => details.append(body()), { once: true });
  return details;
}

/** Say what a diff does not: a file's type, a new mode or owner, and the size of what has no diff. */
function describe({ before, after, diff, masked }) {
  const now = after ?? before;
  const differs = (name) =>
    before && after && before[name] !== after[name] && `${name} ${before[name]} → ${after[name]}`;
  const kind = now.type === "file" ? !diff && bytes(now.size) : now.target ? `link to ${now.target}` : now.type;
  const notes = [kind, differs("mode"), differs("uid"), differs("gid"), masked && "secrets masked"];
  return h("span", { class: "muted" }, notes.filter(Boolean).join(" · "));
}
