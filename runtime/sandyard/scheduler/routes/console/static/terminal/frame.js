// Draws a terminal with xterm.js, which the Lambda's bundle adds to this folder. The frame has no origin and no network.
// Its port brings output, and takes `{size}`, `{keys}` and `{drawn}` back.

import { FitAddon, Terminal } from "./xterm.js";

addEventListener("message", ({ source, ports: [port] }) => source === parent && open(port));

function open(port) {
  const terminal = new Terminal({
    fontFamily: 'ui-monospace, "SF Mono", Menlo, Consolas, "DejaVu Sans Mono", monospace',
    fontSize: 13,
    lineHeight: 1.2,
    scrollback: 10_000,
    minimumContrastRatio: 4.5,
    theme: { background: "#171512", foreground: "#ece6dc", cursor: "#f0a35e", selectionBackground: "#5a4a36" },
  });
  const fit = new FitAddon();
  const sendSize = () => port.postMessage({ size: { cols: terminal.cols, rows: terminal.rows } });
  terminal.loadAddon(fit);
  terminal.open(document.body);
  fit.fit();
  sendSize();
  terminal.onResize(sendSize);
  terminal.onData((text) => port.postMessage({ keys: new TextEncoder().encode(text) }));
  terminal.onBinary((text) => port.postMessage({ keys: Uint8Array.from(text, (each) => each.charCodeAt(0)) }));
  terminal.attachCustomKeyEventHandler((event) => !(event.shiftKey && event.key === "Tab"));
  port.onmessage = ({ data }) => terminal.write(data, () => port.postMessage({ drawn: true }));
  addEventListener("resize", () => innerHeight && fit.fit()); // it has no height while another tab is shown
  addEventListener("focus", () => terminal.focus());
  terminal.focus();
}
