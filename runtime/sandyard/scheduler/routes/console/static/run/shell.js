// A shell in a workspace, through envd's process service. It sends the workspace's token, and never the API key.

import { ApiError, checkedFetch } from "../lib/api.js";
import { fromBase64, toBase64 } from "../lib/base64.js";

const ENVD_PORT = 49983;
const HEADER_BYTES = 5; // of a Connect envelope: its flags, and its length
const END_OF_STREAM = 2;
const MAX_INPUT = 128 * 1024;

export class Shell {
  #url;
  #headers;
  #started = Promise.withResolvers(); // gives its pid
  #typed = [];
  #sending = Promise.resolve();

  constructor(session, id, token) {
    this.#url = `${session.workspaceOrigin?.replace("*", `${ENVD_PORT}-${id}`) ?? ""}/process.Process`;
    this.#headers = { "E2b-Sandbox-Id": id, "E2b-Sandbox-Port": ENVD_PORT, "X-Access-Token": token };
  }

  /** Run the shell, and await `write` with each piece of its output. Return how it ended, such as "exit status 0". */
  async run(size, write, signal) {
    const start = { process: { cmd: "/bin/bash", args: ["-l"], envs: { TERM: "xterm-256color" } }, pty: { size } };
    const reply = await this.#post("Start", "application/connect+json", envelope(start), { signal });
    for await (const { event } of messages(reply.body)) {
      if (event.start) this.#started.resolve(event.start.pid);
      if (event.data) await write(fromBase64(event.data.pty));
      if (event.end) return event.end.status;
    }
    throw new ApiError(0, "The connection broke.");
  }

  /** Send keys in order. Those that are typed during one request go together in the next. */
  type(bytes) {
    for (const byte of bytes) this.#typed.push(byte);
    const send = async () => {
      while (this.#typed.length)
        await this.#call("SendInput", { input: { pty: toBase64(this.#typed.splice(0, MAX_INPUT)) } });
    };
    return (this.#sending = this.#sending.then(send, send));
  }

  resize(size) {
    return this.#call("Update", { pty: { size } });
  }

  /** Kill the shell. The request outlives the page. */
  kill() {
    return this.#call("SendSignal", { signal: "SIGNAL_SIGKILL" }, { keepalive: true });
  }

  async #call(method, message, options) {
    const process = { pid: await this.#started.promise };
    await this.#post(method, "application/json", JSON.stringify({ process, ...message }), options);
  }

  #post(method, type, body, options) {
    const headers = { ...this.#headers, "Content-Type": type };
    return checkedFetch(`${this.#url}/${method}`, { method: "POST", headers, body, credentials: "omit", ...options });
  }
}

function envelope(message) {
  const json = new TextEncoder().encode(JSON.stringify(message));
  const header = new DataView(new ArrayBuffer(HEADER_BYTES));
  header.setUint32(1, json.length);
  return new Uint8Array([...new Uint8Array(header.buffer), ...json]);
}

/** Yield the messages of a Connect stream, and throw the error that it ends with, if any. */
async function* messages(body) {
  const reader = body.getReader();
  let buffer = new Uint8Array();
  for (let read; !(read = await reader.read()).done;) {
    const joined = new Uint8Array(buffer.length + read.value.length);
    joined.set(buffer);
    joined.set(read.value, buffer.length);
    buffer = joined;
    while (buffer.length >= HEADER_BYTES) {
      const end = HEADER_BYTES + new DataView(buffer.buffer, buffer.byteOffset).getUint32(1);
      if (buffer.length < end) break;
      const message = JSON.parse(new TextDecoder().decode(buffer.subarray(HEADER_BYTES, end)));
      if (message.error) throw new ApiError(0, message.error.message);
      if (buffer[0] & END_OF_STREAM) return;
      buffer = buffer.subarray(end);
      yield message;
    }
  }
}
