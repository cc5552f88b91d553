// The server draws every page. This applies a choice at once, and follows live runs.

const POLL_MS = 1500;

document.addEventListener("change", ({ target }) => {
  if (target.matches("select, [type=checkbox]")) target.form.requestSubmit();
});

async function fetchText(url) {
  const response = await fetch(url);
  if (!response.ok) throw new Error(response.statusText);
  return response.text();
}

async function refresh() {
  const shown = document.querySelector("main");
  if ((await fetchText("./version")) === shown.dataset.version) return;
  const page = new DOMParser().parseFromString(await fetchText(location.href), "text/html");
  for (const { id } of shown.querySelectorAll("details[open]")) {
    page.getElementById(id)?.setAttribute("open", "");
  }
  shown.replaceWith(page.querySelector("main"));
}

async function follow() {
  const status = document.getElementById("status");
  try {
    if (!document.hidden) await refresh();
    status.textContent = "following";
  } catch {
    status.textContent = "not connected";
  }
  setTimeout(follow, POLL_MS);
}

if (document.querySelector("main").dataset.version) follow();
