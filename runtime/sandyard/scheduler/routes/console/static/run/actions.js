// The buttons that pause, resume, fork and kill a workspace. Each first says what it will do.

import { ApiError, path, request } from "../lib/api.js";
import { fill, h, select } from "../lib/dom.js";
import { link } from "../lib/route.js";

const TIMEOUTS = [
  ["300", "5 minutes"],
  ["900", "15 minutes"],
  ["3600", "1 hour"],
  ["14400", "4 hours"],
];

export function actions(watched) {
  const { id, run } = watched;
  const post = (action, body) => request("POST", path`/sandboxes/${id}/${action}`, { body });
  const ending = watched.workspace?.lifecycle.onTimeout === "pause" ? "is paused" : "expires, and its files are lost";
  const fork = async (timeout) => {
    const [{ sandbox, error }] = await (await post("fork", { timeout })).json();
    if (error) throw new ApiError(error.code, error.message);
    location.hash = link(["runs", sandbox.sandboxID]);
  };
  const all = [
    {
      name: "Pause",
      from: ["running"],
      act: () => post("pause", {}),
      text: "Its state is saved, and its connections break.",
    },
    {
      name: "Resume",
      from: ["paused"],
      act: (timeout) => post("connect", { timeout }),
      hasTimeout: true,
      text: `It goes on where it stopped. After this time it ${ending}.`,
    },
    {
      name: "Fork",
      from: ["running"],
      act: fork,
      hasTimeout: true,
      text: `A copy starts with the same memory and disk. After this time the copy ${ending}.`,
    },
    {
      name: "Kill",
      from: ["running", "paused"],
      act: () => request("DELETE", path`/sandboxes/${id}`),
      isDangerous: true,
      text: "It ends for good. Its trace is kept.",
    },
  ];
  return all
    .filter((action) => action.from.includes(run.state))
    .map((action) =>
      h("button", { class: action.isDangerous && "danger", onclick: () => confirm(action, watched) }, action.name),
    );
}

function confirm({ name, text, act, hasTimeout, isDangerous }, watched) {
  const problem = h("p", { class: "problem", role: "alert" });
  const submit = h("button", { class: isDangerous ? "primary danger" : "primary", autofocus: !isDangerous }, name);
  const cancel = h("button", { type: "button", autofocus: isDangerous, onclick: () => dialog.close() }, "Cancel");
  const onsubmit = async (event) => {
    event.preventDefault();
    if (submit.ariaBusy) return;
    submit.ariaBusy = "true";
    try {
      await act(Number(event.target.elements.timeout?.value));
      await watched.refresh();
      dialog.close();
      document.querySelector("main").focus(); // the button that opened it is gone
    } catch (error) {
      fill(problem, error.message);
      submit.ariaBusy = null;
    }
  };
  const form = h(
    "form",
    { onsubmit },
    h("h2", { id: "question" }, `${name} this workspace?`),
    h("p", {}, text),
    hasTimeout && select("Run for", "timeout", TIMEOUTS, "900"),
    problem,
    h("div", { class: "actions" }, cancel, submit),
  );
  const dialog = h("dialog", { "aria-labelledby": "question", onclose: () => dialog.remove() }, form);
  document.body.append(dialog);
  dialog.showModal();
}
