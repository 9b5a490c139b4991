// A terminal in a running workspace. This side talks to the workspace, and a sandboxed frame draws the screen.

import { path, request } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { empty } from "../lib/states.js";
import { Shell } from "./shell.js";

const LEASE_SECONDS = 300; // while a shell is open, its workspace has at least this long to run

export function terminalTab({ session, watched, signal }) {
  const [screen, footer] = [h("div", { class: "card screen" }), h("div", { class: "stack" })];
  let isOpen = false;
  let ending = "";
  const open = async () => {
    isOpen = true;
    fill(footer, h("p", { class: "muted" }, "Shift+Tab leaves the terminal. The shell ends when you leave this run."));
    ending = await runShell(session, watched, screen, signal).then(
      (status) => `The shell ended: ${status}`,
      (error) => `The shell was cut off: ${error.message}`,
    );
    isOpen = false;
    offer();
  };
  const offer = () => {
    if (isOpen) return;
    const button = watched.run.state === "running" && h("button", { class: "primary", onclick: open }, "Open a shell");
    if (ending)
      return fill(footer, h("div", { class: "toolbar" }, h("p", { class: "muted", role: "status" }, ending), button));
    if (!button) return fill(footer, empty("It is not running", "Only a running workspace can have a shell."));
    const invitation = empty(
      "A shell in this workspace",
      "What you do is recorded in its trace. To leave this run as it is, fork it first.",
    );
    invitation.append(button);
    fill(footer, invitation);
  };
  watched.on("state", offer);
  return [screen, footer];
}

async function runShell(session, { id, workspace }, screen, signal) {
  const port = await openFrame(screen);
  const shell = new Shell(session, id, workspace.envdAccessToken);
  const ignore = () => {}; // the shell's own stream says what is wrong
  const firstSize = Promise.withResolvers();
  let drawn;
  port.onmessage = ({ data }) => {
    if (data.size) firstSize.resolve(data.size);
    if (data.size) shell.resize(data.size).catch(ignore);
    if (data.keys) shell.type(data.keys).catch(ignore);
    if (data.drawn) drawn.resolve();
  };
  // Each piece waits until it is drawn, so that endless output cannot fill the browser's memory.
  const write = (bytes) => {
    drawn = Promise.withResolvers();
    port.postMessage(bytes);
    return drawn.promise;
  };
  const renew = () =>
    request("POST", path`/sandboxes/${id}/refreshes`, { body: { duration: LEASE_SECONDS } }).catch(ignore);
  const kill = () => shell.kill().catch(ignore);
  const timer = setInterval(renew, (LEASE_SECONDS / 5) * 1000);
  const left = new Promise((resolve) => signal.addEventListener("abort", resolve));
  addEventListener("pagehide", kill);
  renew();
  try {
    // Leaving the page removes the frame, which then never answers a write.
    return await Promise.race([
      firstSize.promise.then((size) => shell.run(size, write, signal)),
      left.then(() => signal.throwIfAborted()),
    ]);
  } catch (error) {
    kill();
    throw error;
  } finally {
    port.onmessage = null;
    clearInterval(timer);
    removeEventListener("pagehide", kill);
  }
}

/** Put a new terminal on the screen, and return the port that leads to it. */
async function openFrame(screen) {
  const frame = h("iframe", {
    title: "Terminal",
    sandbox: "allow-scripts",
    src: new URL("../terminal/frame.html", import.meta.url),
  });
  await new Promise((resolve) => {
    frame.addEventListener("load", resolve, { once: true });
    fill(screen, frame);
  });
  const { port1, port2 } = new MessageChannel();
  frame.contentWindow.postMessage(null, "*", [port2]);
  frame.focus();
  return port1;
}
