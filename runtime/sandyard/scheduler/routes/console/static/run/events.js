// Draws a trace's events as rows of the timeline. docs/reference/formats.md lists their fields.

import { fromBase64 } from "../lib/base64.js";
import { h, output } from "../lib/dom.js";
import { bytes, clockTime, duration, plural } from "../lib/format.js";
import { link } from "../lib/route.js";
import { runLink } from "../pages/runs.js";

const SHOWN_LINES = 12; // of a long output, the last ones
const SHOWN_CHARACTERS = 2000;
const MAX_COMMAND = 400;

const code = (text) => h("code", {}, text);
const muted = (text) => text && h("span", { class: "muted" }, text);
const badge = (text, tone = "") => h("span", { class: `badge ${tone}` }, text);
const size = (fields) => fields.content_bytes != null && muted(bytes(fields.content_bytes));
const answer = (fields) => fields.status && badge(fields.status, fields.status >= 400 ? "warn" : "");
const file = (verb) => (fields) => ({
  group: "files",
  line: [verb, code(fields.path), size(fields)],
  body: content(fields),
});
const note = (describe) => (fields) => ({ group: "life", line: describe(fields) });

// For each kind, a function from its fields to `{group, line, body, tone}`.
const KINDS = new Map(
  Object.entries({
    create: note((f) => [
      f.parent ? ["Forked from", runLink(f.parent)] : ["Created from", code(`${f.image}:${f.version}`)],
    ]),
    resume: note((f) => ["Resumed", f.rollback && muted(`from an earlier checkpoint: ${f.rollback.reason}`)]),
    restored: note((f) => ["Restored", f.memory_lost && badge("memory lost", "warn")]),
    restart: note((f) => ["Restarted", muted(f.reason), f.memory_lost && badge("memory lost", "warn")]),
    pause: note(() => "Paused"),
    fork: (f, event) => ({
      group: "life",
      line: ["Forked", h("a", { href: link(["runs", event.workspace, "forks"]) }, "See the forks")],
    }),
    snapshot: note((f) => ["Snapshot taken", code(f.checkpoint)]),
    end: note((f) => ["Ended", badge(f.reason, ["failed", "lost"].includes(f.reason) ? "bad" : ""), muted(f.detail)]),
    dropped: (f) => ({
      group: "life",
      tone: "bad",
      line: [`${plural(f.count ?? 1, "event")} not recorded`, muted(f.reason)],
    }),
    network: (f) => ({ group: "network", line: ["Network rules changed", code(JSON.stringify(f.network))] }),
    file_read: file("Read"),
    file_write: file("Wrote"),
    make_dir: file("Made folder"),
    remove: file("Removed"),
    move: (f) => ({ group: "files", line: ["Moved", code(f.path), "to", code(f.destination)] }),
    stdin: (f) => ({ group: "input", line: [f.typed ? "Typed" : "Input", size(f)], body: content(f) }),
    stdin_close: () => ({ group: "input", line: "Input closed" }),
    resize: () => ({ group: "input", line: "Terminal resized" }),
    signal: (f) => ({ group: "commands", line: [`Signal ${f.signal} sent`, muted(`to process ${f.pid}`)] }),
    port: (f) => ({ group: "network", line: [`Port ${f.port}`, code(`${f.method} ${f.path}`), answer(f)] }),
    mcp_call: (f) => ({ group: "commands", line: ["MCP tool", code(f.tool), answer(f), muted(duration(f.seconds))] }),
    egress,
  }),
);

/** Return the row of any event but a command's start or end. */
export function eventRow(event) {
  const unknown = () => ({ group: "life", line: [event.kind, code(JSON.stringify(event.fields))] });
  return row(event, (KINDS.get(event.kind) ?? unknown)(event.fields, event));
}

/** Return the row of a command. Its start or its end may be missing, when that is on another page. */
export function commandRow(start, end) {
  const result = end?.fields ?? {};
  const isFailure = Boolean(result.exit_code || result.signal || result.timed_out || result.error);
  const text = start ? commandLine(start.fields) : "";
  const line = [
    start
      ? h("code", { class: "command" }, text.length > MAX_COMMAND ? `${text.slice(0, MAX_COMMAND)}…` : text)
      : muted("An earlier command"),
    h(
      "span",
      { class: "result" },
      end ? outcome(result, isFailure) : badge("no end yet"),
      start && end && muted(duration(end.time - start.time)),
    ),
  ];
  const body = [
    text.length > MAX_COMMAND && folded("The whole command", () => h("pre", {}, text)),
    stream(result, "stdout"),
    stream(result, "stderr"),
  ];
  return row(end && !start ? end : { ...start, fields: result }, {
    group: "commands",
    line,
    body,
    tone: isFailure && "bad",
  });
}

/** Return where a request went: its host, and its port, method and path if it had them. */
export function destination({ method, host, port, path }) {
  return `${method ? `${method} ` : ""}${host ?? ""}${port ? `:${port}` : ""}${path ?? ""}`;
}

function row(event, { group, line, body, tone }) {
  const { error } = event.fields;
  return h(
    "li",
    { class: `event ${tone || (error ? "bad" : "")}`, "data-group": group },
    clockTime(new Date(event.time * 1000)),
    h(
      "div",
      {},
      h("div", { class: "line" }, [line].flat(Infinity).map(asElement)),
      body,
      error && h("p", { class: "problem" }, error),
    ),
  );
}

function asElement(part) {
  return typeof part === "string" && part ? h("span", {}, part) : part;
}

function egress(fields) {
  const target = [code(destination(fields)), muted(fields.protocol)];
  if (fields.allowed) {
    return {
      group: "network",
      line: ["Reached", target, answer(fields), fields.credential && muted(`with ${fields.credential}`)],
    };
  }
  const [word, tone] = fields.enforced === false ? ["would be denied", "warn"] : ["denied", "bad"];
  return { group: "denials", tone, line: [badge(word, tone), target], body: h("p", { class: "muted" }, fields.reason) };
}

/** Return a command as it was typed. The SDKs wrap each one in `bash -l -c`. */
function commandLine({ argv = [] }) {
  if (!Array.isArray(argv)) return String(argv);
  if (/sh$/.test(argv[0]) && argv.length <= 4 && argv.at(-2) === "-c") return argv.at(-1);
  return argv.map((word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : JSON.stringify(word))).join(" ");
}

function outcome(result, isFailure) {
  const tone = isFailure ? "bad" : "good";
  if (result.ran_out_of) return badge(`out of ${result.ran_out_of}`, "bad");
  if (result.timed_out) return badge("timed out", tone);
  if (result.signal) return badge(`signal ${result.signal}`, tone);
  return badge(result.exit_code == null ? "no exit code" : `exit ${result.exit_code}`, tone);
}

/** Return what the trace has of a stream: its head, then its tail if the middle was cut. */
function streamText(fields, name) {
  const part = (field) => fields[field] ?? new TextDecoder().decode(fromBase64(fields[`${field}_base64`] ?? ""));
  const [head, tail] = [part(name), part(`${name}_tail`)];
  if (tail) return `${head}\n[… ${bytes(fields[`${name}_omitted`] ?? 0)} not kept …]\n${tail}`;
  return fields[`${name}_truncated`] ? `${head}\n[… the rest was not kept]` : head;
}

/** Return a command's output. Of a long one only the end shows at first, since that is where the verdict is. */
function stream(fields, name) {
  const text = streamText(fields, name).trimEnd();
  if (!text) return notKept(fields, name);
  const end = text.slice(-SHOWN_CHARACTERS).split("\n").slice(-SHOWN_LINES).join("\n");
  const block = (shown) => h("pre", {}, output(shown));
  const element = h("div", { class: `output ${name}` }, block(end));
  if (end !== text) {
    const toggle = () => {
      button.ariaExpanded = button.ariaExpanded !== "true";
      element.lastChild.replaceWith(block(button.ariaExpanded === "true" ? text : end));
    };
    const button = h(
      "button",
      { "aria-expanded": "false", onclick: toggle },
      `All of ${name} (${bytes(fields[`${name}_bytes`] ?? text.length)})`,
    );
    element.prepend(button);
  }
  return element;
}

function notKept(fields, name) {
  const [count, why] = [fields[`${name}_bytes`], fields[`${name}_withheld`]];
  const isMissing = count > 0 && !(name in fields);
  return isMissing && h("p", { class: "muted" }, `${bytes(count)} of ${name} not kept${why ? `: ${why}` : ""}`);
}

function content(fields) {
  if (fields.content_withheld) return notKept(fields, "content");
  return Boolean(fields.content) && folded("Content", () => h("pre", {}, output(streamText(fields, "content"))));
}

/** Return a `<details>` whose content is built when it is first opened. */
function folded(title, build) {
  const details = h("details", {}, h("summary", {}, title));
  details.addEventListener("toggle", () => details.append(h("div", { class: "output" }, build())), { once: true });
  return details;
}
