// The server draws every page. This applies a choice in place, and follows live runs.

import { morph } from "./morph.js";
import { refreshReadout } from "./readout.js";

const POLL_MS = 1500;

const [form, main, status, newer] = ["#controls", "main", "#status", "#newer"].map((selector) =>
  document.querySelector(selector),
);
let shown = location.search; // the query whose data is on the page
let version = main.dataset.version;
let choices = 0; // an answer that was asked for before the latest choice is dropped
let choosing = false;
let heldBack = null; // a newer list, while the one on the page is being read

async function fetchPage(query) {
  const fields = new URLSearchParams(query);
  // An address without a run means the first, and another may since have become that.
  if (main.dataset.run && !fields.has("run")) fields.set("run", main.dataset.run);
  const response = await fetch(`${location.pathname}?${fields}`);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!page.querySelector("main")) throw new Error(response.statusText);
  return page;
}

function drawFrame(page) {
  document.title = page.title;
  version = page.querySelector("main").dataset.version;
  for (const id of ["trail", "controls"]) morph(document.getElementById(id), page.getElementById(id));
}

function drawMain(page) {
  morph(main, page.querySelector("main"));
  heldBack = null;
  newer.hidden = true;
  refreshReadout();
}

// Afterwards the address, the controls and the data agree, whether or not the server answered.
async function show(query, isNew) {
  const mine = ++choices;
  choosing = true;
  main.setAttribute("aria-busy", "true");
  const asked = new Map([...form.elements].map((field) => [field, field.value]));
  const page = await fetchPage(query).catch(() => null);
  if (mine !== choices) return;
  const field = document.activeElement;
  const typed = field.type === "number" && field.value !== asked.get(field) ? field.value : null;
  if (page) {
    if (isNew && query !== location.search) history.pushState(null, "", query);
    shown = query;
    drawFrame(page);
    drawMain(page);
  } else {
    status.textContent = "not connected";
    if (!isNew) history.replaceState(null, "", location.pathname + shown);
  }
  form.reset();
  if (typed !== null) field.value = typed;
  main.removeAttribute("aria-busy");
  choosing = false;
}

const listOf = (page) => page.querySelector("[data-hold]");
const isBeingRead = () => listOf(main) && (scrollY > 0 || main.contains(document.activeElement));

async function refresh() {
  const mine = choices;
  const response = await fetch(`./version?${new URLSearchParams({ run: main.dataset.run })}`);
  if (!response.ok) throw new Error(response.statusText);
  const latest = await response.text();
  if (latest === "gone") return "this run is gone";
  if (!version) return "";
  if (latest !== version && !choosing) {
    const page = await fetchPage(shown);
    if (mine === choices && page.querySelector("main").dataset.version) {
      drawFrame(page);
      heldBack = page;
    }
  }
  if (heldBack && !choosing) {
    if (isBeingRead()) newer.hidden = listOf(main).isEqualNode(listOf(heldBack));
    else drawMain(heldBack);
  }
  return "following";
}

async function follow() {
  if (!document.hidden) {
    const state = await refresh().catch(() => "not connected");
    if (status.textContent !== state) status.textContent = state;
  }
  setTimeout(follow, POLL_MS);
}

document.addEventListener("change", ({ target }) => target.form?.requestSubmit());
form.addEventListener("submit", (event) => {
  event.preventDefault();
  const filled = [...new FormData(form)].filter(([, value]) => value);
  show(`?${new URLSearchParams(filled)}`, true);
});
newer.addEventListener("click", () => {
  drawMain(heldBack);
  scrollTo(0, 0);
});
addEventListener("popstate", () => {
  if (location.search !== shown || choosing) show(location.search, false);
});
addEventListener("pageshow", ({ persisted }) => persisted && show(location.search, false));

if (version || main.dataset.run) follow();
