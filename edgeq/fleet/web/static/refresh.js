// Keeps the page current, and says so in a notice when it is not.

import { drawPlots } from "./plots.js";

const EVERY = 2000, OLD_AFTER = 6000, GIVE_UP_AFTER = 10000; // milliseconds
const main = document.querySelector("main"), notice = document.getElementById("stale");
let updated = Date.now(), failed = false;

const selecting = () => !document.getSelection().isCollapsed;

function morph(shown, fresh) {
  if (shown.dataset?.plot && fresh.dataset?.plot) {
    shown.dataset.plot = fresh.dataset.plot;
    return false; // what is inside is uPlot's
  }
  return shown.nodeName !== "FORM"; // somebody may be typing
}

async function refresh() {
  if (!document.hidden) {
    try {
      // Built from parts, since fetch refuses a URL that holds a login.
      const url = location.origin + location.pathname + location.search;
      const response = await fetch(url, { signal: AbortSignal.timeout(GIVE_UP_AFTER) });
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      const fresh = page.querySelector("main[data-age]"); // a proxy's error page has none
      failed = !fresh;
      if (fresh && !selecting()) {
        Idiomorph.morph(main, fresh, { callbacks: { beforeNodeMorphed: morph } });
        drawPlots();
        updated = Date.now();
      }
    } catch {
      failed = true;
    }
  }
  setTimeout(refresh, EVERY);
}

function showAge() {
  const waited = Date.now() - updated, seconds = Math.round(waited / 1000 + +main.dataset.age);
  const age = seconds < 120 ? `${seconds} s` : `${Math.round(seconds / 60)} min`;
  const why = selecting() && !failed ? "Updates wait while text is selected" : "The server is not answering";
  notice.hidden = !failed && waited < OLD_AFTER;
  notice.textContent = `${why}. What you see is ${age} old.`;
}

drawPlots();
setTimeout(refresh, EVERY);
setInterval(showAge, 500);
