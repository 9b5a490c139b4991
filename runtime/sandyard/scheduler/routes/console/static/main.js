// The console's entry point: signs the browser in, and shows the page that the address names.

import { ApiError, get, request } from "./lib/api.js";
import { h } from "./lib/dom.js";
import { askOtherTabs, getKey, onKeyChange, setKey, signOut } from "./lib/key.js";
import { currentRoute, link } from "./lib/route.js";
import { empty, failure, loading } from "./lib/states.js";
import { imagePage, templatePage } from "./pages/builds.js";
import { imagesPage } from "./pages/images.js";
import { runPage } from "./pages/run.js";
import { runsPage } from "./pages/runs.js";
import { brand, signInPage } from "./pages/sign-in.js";
import { usagePage } from "./pages/usage.js";

const SECTIONS = { runs: "Runs", images: "Images", usage: "Usage" };
// By the first part of the path: the section, its list, and the page of one item. A page is a function of
// `{session, id, signal}` that returns its elements. The signal aborts when the page is left.
const PAGES = new Map([
  ["runs", { section: "runs", list: runsPage, item: runPage }],
  ["images", { section: "images", list: imagesPage, item: imagePage }],
  ["templates", { section: "images", list: imagesPage, item: templatePage }],
  ["usage", { section: "usage", list: usagePage }],
]);

let session = null;
let shown = null; // the page's path and its AbortController

async function start() {
  leavePage();
  session = null;
  document.body.replaceChildren(loading());
  try {
    await redeemTicket();
    if (!getKey()) throw new ApiError(401, "");
    session = await get("/console/session");
    showPage();
  } catch (error) {
    if (error.status !== 401) return document.body.replaceChildren(h("main", {}, failure(error, start)));
    showSignIn(error.message);
    askOtherTabs();
  }
}

/** Exchange the ticket in a link from `sandyard console` for its key. A used one is ignored if there is a key. */
async function redeemTicket() {
  const { parts, query } = currentRoute();
  if (!query.has("ticket")) return;
  history.replaceState(null, "", link(parts));
  const body = { ticket: query.get("ticket") };
  try {
    const reply = await request("POST", "/console/tickets/redeem", { body, key: "" });
    setKey((await reply.json()).apiKey);
  } catch (error) {
    if (error.status !== 401 || !getKey()) throw error;
  }
}

function showSignIn(message) {
  leavePage();
  session = null;
  document.title = "Sign in · sandyard";
  document.body.replaceChildren(signInPage(message, start));
  document.querySelector("input").focus();
}

/** Show the address's page, unless it is shown already: a page follows its own tabs and filters. */
function showPage() {
  const [name = "runs", id] = currentRoute().parts;
  const path = link([name, id]);
  if (shown?.path === path) return;
  leavePage();
  shown = { path, controller: new AbortController() };
  const pages = PAGES.get(name);
  const page = (id ? pages?.item : pages?.list) ?? (() => empty("There is no such page"));
  const main = h("main", { tabindex: -1 }, page({ session, id, signal: shown.controller.signal }));
  document.title = `${id ?? SECTIONS[pages?.section] ?? "Not found"} · sandyard`;
  document.body.replaceChildren(topBar(pages?.section), main);
  scrollTo(0, 0);
  main.focus({ preventScroll: true });
}

function leavePage() {
  shown?.controller.abort();
  shown = null;
}

function topBar(current) {
  const links = Object.entries(SECTIONS).map(([name, title]) =>
    h("a", { href: link([name]), "aria-current": name === current && "page" }, title),
  );
  return h(
    "header",
    { class: "top" },
    h("a", { href: link(["runs"]), "aria-label": "sandyard" }, brand()),
    h("nav", { "aria-label": "Sections" }, links),
    h("span", { class: "team", title: `Signed in with the key ${session.keyName}` }, session.team),
    h("button", { class: "quiet", onclick: () => signOut() }, "Sign out"),
  );
}

onKeyChange((reason) => (getKey() ? start() : showSignIn(reason)));
addEventListener("hashchange", () => (currentRoute().query.has("ticket") ? start() : session && showPage()));
addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key !== "/" || !search || event.target.matches("input, select")) return;
  event.preventDefault();
  search.focus();
});
start();
