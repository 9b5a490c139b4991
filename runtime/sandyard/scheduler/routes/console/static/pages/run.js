// One run: its facts, which follow its state, and its tabs.

import { get, isTemporary, path, pause } from "../lib/api.js";
import { facts, fill, h } from "../lib/dom.js";
import { bytes, relativeTime, runDuration, runStatus } from "../lib/format.js";
import { followRoute, link } from "../lib/route.js";
import { load } from "../lib/states.js";
import { actions } from "../run/actions.js";
import { changesTab } from "../run/changes.js";
import { denialsTab } from "../run/denials.js";
import { forksTab } from "../run/forks.js";
import { portsTab } from "../run/ports.js";
import { terminalTab } from "../run/terminal.js";
import { timelineTab } from "../run/timeline.js";
import { metadataChips, runLink } from "./runs.js";

const POLL_SECONDS = 3;
// A tab that is kept stays as it was while another is shown. The others are built again each time.
const TABS = [
  { name: "timeline", title: "Timeline", build: timelineTab, isKept: true },
  { name: "denials", title: "Denials", build: denialsTab },
  { name: "changes", title: "Changes", build: changesTab, isKept: true },
  { name: "forks", title: "Forks", build: forksTab },
  { name: "terminal", title: "Terminal", build: terminalTab, isKept: true },
  { name: "ports", title: "Ports", build: portsTab },
];

/** A run that keeps itself up to date. `workspace` is E2B's description of it, or null once it has ended. */
class WatchedRun extends EventTarget {
  ports = new Set(); // those that the timeline has seen requests to

  constructor(id, signal) {
    super();
    Object.assign(this, { id, signal });
  }

  async refresh() {
    const run = await get(path`/runs/${this.id}`, {}, this.signal);
    const ifGone = (error) => (error.status === 404 ? null : Promise.reject(error));
    this.workspace =
      run.state === "ended" ? null : await get(path`/sandboxes/${this.id}`, {}, this.signal).catch(ifGone);
    run.state = this.workspace?.state ?? run.state; // the later of the two
    const hasChanged = run.state !== this.run?.state;
    this.run = run;
    this.dispatchEvent(new Event("refresh"));
    if (hasChanged) this.dispatchEvent(new Event("state"));
  }

  async poll() {
    while (this.run.state !== "ended") {
      await pause(POLL_SECONDS, this.signal);
      await this.refresh().catch((error) => isTemporary(error) || Promise.reject(error));
    }
  }

  /** Call `listener` now, and at each "refresh" or each change of "state". */
  on(type, listener, signal = this.signal) {
    this.addEventListener(type, listener, { signal });
    listener();
  }
}

export function runPage({ session, id, signal }) {
  return load(signal, async () => {
    const watched = new WatchedRun(id, signal);
    await watched.refresh();
    watched.poll().catch((error) => signal.aborted || reportError(error));
    return [heading(watched), summary(watched), tabs(session, watched, signal)];
  });
}

function heading(watched) {
  const [state, buttons] = [h("span", { role: "status" }), h("div", { class: "actions" })];
  watched.on("state", () => {
    fill(state, runStatus(watched.run));
    fill(buttons, actions(watched));
  });
  const title = h("h1", {}, h("a", { href: link(["runs"]) }, "Runs"), h("span", { class: "id" }, watched.id));
  return h("div", { class: "heading" }, title, state, buttons);
}

function summary(watched) {
  const { run } = watched;
  const [times, problem] = [h("div", { class: "contents" }), h("p", { class: "problem" })];
  watched.on("refresh", () => {
    const { run, workspace } = watched;
    const timeout = run.state === "running" && workspace && relativeTime(workspace.endAt);
    const timeoutName = workspace?.lifecycle.onTimeout === "pause" ? "Pauses" : "Expires";
    fill(
      times,
      facts([
        ["Started", relativeTime(run.startedAt)],
        ["Duration", runDuration(run)],
        [timeoutName, timeout],
      ]),
    );
    fill(problem, workspace?.metadata["sandyard.problem"] ?? run.endDetail);
  });
  const fixed = facts([
    ["Image", [run.image, h("span", { class: "muted" }, `:${run.version}`)]],
    ["Size", run.cpuCount && `${run.cpuCount} CPU · ${bytes(run.memoryMB * 2 ** 20)}`],
    ["Key", run.keyName],
    ["Parent", run.parentID && runLink(run.parentID)],
  ]);
  return h(
    "section",
    { class: "summary", "aria-label": "Summary" },
    times,
    fixed,
    metadataChips(run.metadata),
    problem,
  );
}

function tabs(session, watched, signal) {
  const links = TABS.map((tab) => h("a", { href: link(["runs", watched.id, tab.name]) }, tab.title));
  const panels = TABS.map((tab) => h("section", { class: "stack", "aria-label": tab.title }));
  followRoute(signal, ({ parts }, showing) => {
    const chosen = TABS.find((tab) => tab.name === parts[2]) ?? TABS[0];
    TABS.forEach((tab, index) => {
      const panel = panels[index];
      panel.hidden = tab !== chosen;
      links[index].ariaCurrent = tab === chosen ? "page" : null;
      if (tab === chosen && !(tab.isKept && panel.firstChild)) {
        fill(panel, tab.build({ session, watched, signal: tab.isKept ? signal : showing }));
      }
    });
  });
  return [h("nav", { class: "tabs", "aria-label": "Views of the run" }, links), panels];
}
