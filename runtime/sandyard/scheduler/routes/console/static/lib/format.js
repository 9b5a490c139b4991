// Formats times, sizes and states.

import { h } from "./dom.js";

const UNITS = [
  ["d", 86400],
  ["h", 3600],
  ["min", 60],
  ["s", 1],
];
const RELATIVE = new Intl.RelativeTimeFormat("en", { style: "short" });
const CLOCK = new Intl.DateTimeFormat("en", { timeStyle: "medium", hourCycle: "h23" });
const TONES = new Map(
  Object.entries({
    good: ["running", "ready", "good"],
    warn: ["paused", "queued", "waiting", "building", "interrupted"],
    bad: ["failed", "lost", "error"],
  }).flatMap(([tone, states]) => states.map((state) => [state, tone])),
);

/** Format seconds in at most two units, such as `3 min 20 s`. */
export function duration(seconds) {
  if (seconds < 1) return `${Math.max(0, Math.round(seconds * 1000))} ms`;
  if (seconds < 10) return `${seconds.toFixed(1)} s`;
  const index = UNITS.findIndex(([, size]) => seconds >= size);
  const [[unit, size], [nextUnit, nextSize] = []] = UNITS.slice(index);
  const rest = Math.floor((seconds % size) / nextSize);
  return `${Math.floor(seconds / size)} ${unit}` + (rest ? ` ${rest} ${nextUnit}` : "");
}

export function bytes(count) {
  const power = Math.min(Math.floor(Math.log2(count || 1) / 10), 4);
  return `${Number((count / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function plural(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

/** Return a `<time>` that says how long ago or ahead a moment is, with its date as the title. */
export function relativeTime(timestamp) {
  const date = new Date(timestamp);
  const seconds = (date - Date.now()) / 1000;
  const [unit, size] =
    [
      ["day", 86400],
      ["hour", 3600],
      ["minute", 60],
    ].find(([, each]) => Math.abs(seconds) >= each) ?? [];
  const text = unit ? RELATIVE.format(Math.round(seconds / size), unit) : seconds > 5 ? "within a minute" : "just now";
  return h("time", { datetime: timestamp, title: date.toString() }, text);
}

export function clockTime(date) {
  return h("time", { title: date.toString() }, Number.isNaN(date.getTime()) ? "" : CLOCK.format(date));
}

/** Return a coloured label for the state of a run or a build. */
export function status(state) {
  return h("span", { class: `status ${TONES.get(state) ?? ""}` }, state);
}

export function runStatus(run) {
  return status(run.state === "ended" ? (run.endReason ?? "ended") : run.state);
}

/** Return how long ago a run started, or how long it ran before its end or its pause. */
export function runDuration(run) {
  const end = run.state === "running" ? Date.now() : Date.parse(run.endedAt ?? run.pausedAt);
  return Number.isNaN(end) ? null : duration((end - Date.parse(run.startedAt)) / 1000);
}
