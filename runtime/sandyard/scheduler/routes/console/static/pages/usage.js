// The team's quota, and how much of it is in use.

import { get } from "../lib/api.js";
import { facts, h } from "../lib/dom.js";
import { bytes, duration } from "../lib/format.js";
import { load } from "../lib/states.js";

const DAYS = 30;

export function usagePage({ signal }) {
  const body = load(signal, async () => {
    const { quota, usage, traceRetentionSeconds } = await get("/team", { days: DAYS }, signal);
    const tiles = [
      tile("Running", usage.running, quota.running),
      tile("Paused", usage.paused, quota.paused),
      tile("Snapshots", usage.snapshots),
      tile("Templates", usage.templates),
      tile("Workspace hours", usage.workspaceHours, undefined, `in the last ${DAYS} days`),
    ];
    const limits = facts([
      ["Longest run", quota.lifetimeSeconds ? duration(quota.lifetimeSeconds) : "No limit"],
      ["CPUs for one workspace", quota.cpuCount ?? "The image's"],
      ["Memory for one workspace", quota.memoryMB ? bytes(quota.memoryMB * 2 ** 20) : "The image's"],
      ["Traces are kept for", duration(traceRetentionSeconds)],
    ]);
    return [
      h("div", { class: "tiles" }, tiles),
      !usage.isComplete && h("p", { class: "muted" }, "There is too much to count here, so these are lower bounds."),
      h("div", { class: "heading" }, h("h2", {}, "Limits")),
      h("div", { class: "card limits" }, limits),
      h("p", { class: "muted" }, "The stack file sets these."),
    ];
  });
  return [h("div", { class: "heading" }, h("h1", {}, "Usage")), body];
}

/** Return one figure. Its `limit` is null if the quota sets none, and undefined if there is no such quota. */
function tile(title, used, limit, period) {
  const hasLimit = typeof limit === "number";
  return h(
    "section",
    { class: "card tile", "aria-label": title },
    h("h2", {}, title),
    h(
      "p",
      {},
      h("strong", {}, used.toLocaleString("en", { maximumFractionDigits: used < 10 ? 2 : 0 })),
      hasLimit && ` of ${limit.toLocaleString("en")}`,
    ),
    hasLimit
      ? h("meter", { value: used, max: limit, high: limit * 0.9, "aria-label": title })
      : h("p", {}, limit === null ? "no limit" : period),
  );
}
