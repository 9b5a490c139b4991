// The outbound requests of a run that the egress policy denied, with the reason for each.

import { getPage, path } from "../lib/api.js";
import { h, row, table } from "../lib/dom.js";
import { clockTime } from "../lib/format.js";
import { empty, paged } from "../lib/states.js";
import { destination } from "./events.js";

export function denialsTab({ watched, signal }) {
  const list = h("tbody", { class: "denials" });
  return paged({
    signal,
    list,
    frame: table(["Time", "Destination", "Protocol", "Reason"], list),
    ifEmpty: empty("Nothing was denied", "Outbound requests that the egress policy refuses are listed here."),
    fetchPage: (nextToken) => getPage(path`/sandboxes/${watched.id}/denials`, { limit: 200, nextToken }, signal),
    render: (denial) =>
      row(
        clockTime(new Date(denial.time)),
        [h("code", {}, destination(denial)), !denial.enforced && h("span", { class: "note" }, "reported only")],
        denial.protocol,
        denial.reason,
      ),
  });
}
