// Links to a workspace's ports.

import { get, path } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { empty, load } from "../lib/states.js";

const TOKEN = "e2b-traffic-access-token";

export function portsTab({ session, watched, signal }) {
  const element = h("div");
  const build = async () => {
    if (watched.run.state !== "running") return empty("It is not running", "Only a running workspace has ports.");
    const { trafficAccessToken } = await get(path`/console/sandboxes/${watched.id}`, {}, signal);
    return portList(session, watched, trafficAccessToken);
  };
  watched.on("state", () => fill(element, load(signal, build)), signal);
  return element;
}

function portList(session, watched, token) {
  const declared = Object.hasOwn(session.ports, watched.run.image) ? session.ports[watched.run.image] : [];
  const ports = new Set([...declared, ...watched.ports]);
  const list = h("ul", { class: "card ports" });
  const draw = () =>
    fill(
      list,
      [...ports].map((port) => h("li", {}, h("strong", {}, port), reach(session, watched.id, port, token))),
    );
  const input = h("input", { type: "number", min: 1, max: 65535, required: true, placeholder: "8000" });
  const add = (event) => {
    event.preventDefault();
    ports.add(input.valueAsNumber);
    input.value = "";
    draw();
  };
  draw();
  const advice = session.domain
    ? "A link has the workspace's token in it, and opens in an origin of its own."
    : "This stack has no ingress.domain, so a browser cannot reach a port. Send these headers instead.";
  const form = h(
    "form",
    { class: "filters", onsubmit: add },
    h("label", { class: "field" }, h("span", {}, "Port"), input),
    h("button", {}, "Add"),
  );
  return [form, list, h("p", { class: "muted" }, "The image's ports are listed, and those in the timeline. ", advice)];
}

function reach(session, id, port, token) {
  if (!session.domain) {
    const headers = [`E2b-Sandbox-Id: ${id}`, `E2b-Sandbox-Port: ${port}`, `${TOKEN}: ${token}`];
    return h(
      "code",
      {},
      `curl ${headers.map((header) => `-H '${header}'`).join(" ")} ${session.workspaceOrigin ?? location.origin}/`,
    );
  }
  const url = new URL(location.origin); // for its scheme and its port
  url.hostname = `${port}-${id}.${session.domain}`;
  return h(
    "a",
    { class: "id", href: `${url}?${TOKEN}=${token}`, target: "_blank", rel: "noopener noreferrer" },
    url.host,
  );
}
