// The list of runs, and its filters. They are kept in the address, where metadata is `metadata.KEY=VALUE`.

import { getPage } from "../lib/api.js";
import { fill, h, row, select, table } from "../lib/dom.js";
import { relativeTime, runDuration, runStatus } from "../lib/format.js";
import { currentRoute, followRoute, link } from "../lib/route.js";
import { empty, paged } from "../lib/states.js";

const METADATA = "metadata.";
const PAGE = 50;
const STATES = ["running", "paused", "ended"];
const END_REASONS = ["killed", "expired", "failed", "lost"];
const STATUSES = [
  ["", "Any"],
  ...[...STATES, ...END_REASONS].map((name) => [name, name[0].toUpperCase() + name.slice(1)]),
];
const HOURS = [
  ["", "Any time"],
  ["1", "Last hour"],
  ["24", "Last day"],
  ["168", "Last week"],
  ["720", "Last 30 days"],
];

export function runsPage({ session, signal }) {
  const [form, chosen, results] = [filterForm(session), h("div", { class: "chips" }), h("div")];
  const heading = h("div", { class: "heading" }, h("h1", {}, "Runs"));
  const refresh = h("button", { onclick: () => dispatchEvent(new Event("hashchange")) }, "Refresh");
  heading.append(refresh);
  followRoute(signal, ({ query }, showing) => {
    for (const name of ["image", "status", "hours"]) form.elements[name].value = query.get(name) ?? "";
    fill(chosen, removableFilters(query));
    fill(results, listOfRuns(query, showing));
  });
  return [heading, form, chosen, results];
}

/** Return a run's metadata as links, each of which filters the list by it. */
export function metadataChips(metadata, query = {}) {
  const chips = Object.entries(metadata).map(([key, value]) =>
    h(
      "a",
      { class: "chip", href: withFilter(query, METADATA + key, value), title: `${key}=${value}` },
      h("span", {}, `${key}=`),
      value,
    ),
  );
  return h("span", { class: "chips" }, chips);
}

export function runLink(id) {
  return h("a", { class: "id", href: link(["runs", id]) }, id);
}

function withFilter(query, name, value) {
  const changed = new URLSearchParams(query);
  changed.set(name, value);
  return link(["runs"], changed);
}

function filterForm(session) {
  const search = h("input", {
    type: "search",
    name: "search",
    placeholder: "key=value, or a run's id",
    autocomplete: "off",
  });
  const images = h(
    "datalist",
    { id: "images" },
    Object.keys(session.ports).map((name) => h("option", { value: name })),
  );
  const submit = (event) => {
    event.preventDefault();
    const [, id, key, value] = /^([a-z0-9]{20})$|^([^=]+)=(.+)$/.exec(search.value.trim()) ?? [];
    if (search.value && !id && !key) {
      search.setCustomValidity("Write metadata as key=value, or give a run's id.");
      return search.reportValidity();
    }
    if (id) location.hash = link(["runs", id]);
    if (key) location.hash = withFilter(currentRoute().query, METADATA + key.trim(), value.trim());
    search.value = "";
  };
  const change = ({ target }) => {
    if (target !== search) location.hash = withFilter(currentRoute().query, target.name, target.value.trim());
  };
  return h(
    "form",
    {
      class: "filters",
      role: "search",
      onsubmit: submit,
      onchange: change,
      oninput: () => search.setCustomValidity(""),
    },
    h("label", { class: "field wide" }, h("span", {}, "Metadata"), search),
    h(
      "label",
      { class: "field" },
      h("span", {}, "Image"),
      h("input", { name: "image", list: "images", placeholder: "Any" }),
      images,
    ),
    select("Status", "status", STATUSES),
    select("Started", "hours", HOURS),
    h("button", { hidden: true }),
  );
}

function removableFilters(query) {
  return [...query]
    .filter(([name]) => name.startsWith(METADATA) || name === "parent")
    .map(([name, value]) => {
      const text = name === "parent" ? `forks of ${value}` : `${name.slice(METADATA.length)}=${value}`;
      return h(
        "a",
        { class: "chip chosen", href: withFilter(query, name, ""), "aria-label": `Remove the filter ${text}` },
        text,
      );
    });
}

function apiQuery(query) {
  const [status, hours] = [query.get("status"), Number(query.get("hours"))];
  // E2B's encoding: each key and value is escaped, and then they are joined as a query of their own.
  const metadata = [...query]
    .filter(([name]) => name.startsWith(METADATA))
    .map(([name, value]) => [name.slice(METADATA.length), value].map(encodeURIComponent));
  return {
    limit: PAGE,
    metadata: String(new URLSearchParams(metadata)),
    image: query.get("image"),
    parent: query.get("parent"),
    [STATES.includes(status) ? "state" : "endReason"]: status,
    startedAfter: hours ? new Date(Date.now() - hours * 3600_000).toJSON() : null,
  };
}

function listOfRuns(query, signal) {
  const [list, filters] = [h("tbody", { class: "runs" }), apiQuery(query)];
  const ifEmpty = query.size
    ? empty("No run matches", h("a", { href: link(["runs"]) }, "Clear the filters"))
    : empty(
        "No runs yet",
        "Each workspace that your team creates is listed here. Try ",
        h("code", {}, "sandyard run -- uname"),
        ".",
      );
  return paged({
    signal,
    list,
    ifEmpty,
    frame: table(["Run", "Status", "Image", "Metadata", "Started", "Duration"], list),
    fetchPage: (nextToken) => getPage("/runs", { ...filters, nextToken }, signal),
    render: (run) =>
      row(
        [
          runLink(run.sandboxID),
          run.parentID && h("span", { class: "note", title: `A fork of ${run.parentID}` }, "fork"),
        ],
        runStatus(run),
        run.image,
        metadataChips(run.metadata, query),
        relativeTime(run.startedAt),
        runDuration(run),
      ),
  });
}
