// The page that asks for an API key.

import { request } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { setKey } from "../lib/key.js";

export function brand() {
  const icon = h("img", { src: new URL("../icon.svg", import.meta.url), alt: "" });
  return h("span", { class: "brand" }, icon, h("span", {}, "sandyard"));
}

export function signInPage(message, signedIn) {
  const problem = h("p", { class: "problem", role: "alert" }, message);
  const input = h("input", {
    type: "password",
    required: true,
    autocomplete: "off",
    pattern: "\\s*[!-~]+\\s*",
    placeholder: "e2b_…",
  });
  const submit = async (event) => {
    event.preventDefault();
    const key = input.value.trim();
    try {
      await request("GET", "/console/session", { key });
      setKey(key);
      signedIn();
    } catch (error) {
      fill(problem, error.message);
    }
  };
  const form = h(
    "form",
    { class: "card", onsubmit: submit },
    h("h1", {}, brand()),
    h("label", { class: "field" }, h("span", {}, "Your team's API key"), input),
    problem,
    h("button", { class: "primary" }, "Sign in"),
    h(
      "p",
      { class: "muted" },
      "It is forgotten when you close the tab. ",
      h("code", {}, "sandyard console"),
      " signs you in from a terminal.",
    ),
  );
  return h("main", { class: "sign-in" }, form);
}
