// The pages work without this script. It adds the review queue's keys, and updates a page that waits for traffic.
"use strict";

const UPDATE_MILLISECONDS = 2000;

// A key clicks the element whose `data-key` it is, unless the person is typing.
addEventListener("keydown", (event) => {
  const modified = event.ctrlKey || event.metaKey || event.altKey;
  if (modified || event.repeat || event.target.matches("textarea, select, input:not([type=checkbox])")) return;
  const key = event.key.toLowerCase();
  const target = [...document.querySelectorAll("[data-key]")].find((e) => e.dataset.key === key && e.offsetParent);
  if (target) {
    event.preventDefault();
    target.click();
  }
});

// Replaces only the live part of the page, so that a snippet which is being copied stays selected.
// Once the page has no live part any more, it is loaded anew.
async function update(live) {
  try {
    const reply = await fetch(location.origin + location.pathname + location.search);
    if (!reply.ok) throw new Error(reply.statusText);
    const fresh = new DOMParser().parseFromString(await reply.text(), "text/html").getElementById("live");
    if (!fresh) return location.reload();
    if (fresh.innerHTML !== live.innerHTML) live.replaceChildren(...fresh.childNodes);
    live.classList.remove("stale");
  } catch {
    live.classList.add("stale");
  }
  setTimeout(update, UPDATE_MILLISECONDS, live);
}

const live = document.getElementById("live");
if (live) {
  live.classList.remove("stale");
  setTimeout(update, UPDATE_MILLISECONDS, live);
}
