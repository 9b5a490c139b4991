// Parses and draws the unified diff of one file.

import { h, output } from "../lib/dom.js";

const HUNK = /^@@ -(\d+)(?:,\d+)? \+(\d+)/;

/** Return a diff's lines, without its header, as `{kind, text, before, after}`. The last two are line numbers. */
export function parseDiff(diff) {
  const lines = [];
  let before, after;
  for (const text of diff.replace(/\n$/, "").split("\n")) {
    const hunk = HUNK.exec(text);
    if (hunk) [before, after] = [Number(hunk[1]), Number(hunk[2])];
    if (before === undefined) continue;
    if (text[0] === "+") lines.push({ kind: "added", text, after: after++ });
    else if (text[0] === "-") lines.push({ kind: "removed", text, before: before++ });
    else if (text[0] === " ") lines.push({ kind: "same", text, before: before++, after: after++ });
    else lines.push({ kind: "hunk", text });
  }
  return lines;
}

export function diffLines(lines) {
  const number = (value) => h("span", { class: "number", "aria-hidden": "true" }, value);
  const rows = lines.map((line) =>
    h("div", { class: line.kind }, number(line.before), number(line.after), h("span", {}, output(line.text))),
  );
  return h("div", { class: "diff" }, rows);
}
