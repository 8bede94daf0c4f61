// Shows the screen that the address names, hands it the keys, and polls the studio.
//
// A screen is a function that returns `{ element, load, poll?, render?, onKey? }`. `load` fetches what it
// shows, `poll` runs each second, and `render` runs whenever the state or a photo changes.

import { changes } from "./answers.js";
import { Refusal } from "./api.js";
import { fill, h } from "./dom.js";
import { showConnection, showHeader } from "./parts/header.js";
import { showKeys } from "./parts/help.js";
import { keyOf } from "./parts/keys.js";
import { closeOverlays, topOverlay } from "./parts/overlay.js";
import { complain } from "./parts/toast.js";
import { button, emptyState } from "./parts/widgets.js";
import { compareScreen } from "./screens/compare.js";
import { labelScreen } from "./screens/label.js";
import { reviewScreen } from "./screens/review.js";
import { setupScreen } from "./screens/setup.js";
import { trainScreen } from "./screens/train.js";
import { tryScreen } from "./screens/try.js";
import { onState, refreshState, state } from "./store.js";

const SCREENS = new Map([
  ["label", { make: labelScreen, step: "label" }],
  ["setup", { make: setupScreen, step: "label" }],
  ["train", { make: trainScreen, step: "train" }],
  ["review", { make: reviewScreen, step: "review" }],
  ["compare", { make: compareScreen, step: "review" }],
  ["try", { make: tryScreen, step: "try" }],
]);
const POLL_MILLISECONDS = 1000;
const main = document.querySelector("main");
let shown = null;
let screen = null;

/** An address such as #review/run-001 names a screen, and may name the run that it starts with. */
function addressParts() {
  return location.hash.slice(1).split("/");
}

function wanted() {
  const [name] = addressParts();
  if (!state.setup) return "setup";
  return SCREENS.has(name) ? name : "label";
}

async function open(name) {
  const opened = SCREENS.get(name).make(addressParts()[1] ?? null);
  shown = name;
  screen = opened;
  closeOverlays();
  fill(main, opened.element);
  main.focus({ preventScroll: true });
  try {
    await opened.load();
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    if (screen !== opened) return;
    screen = null;
    fill(
      main,
      h(
        "div.page",
        {},
        emptyState("This screen did not load", error.message, button("Try again", () => open(name))),
      ),
    );
  }
}

function render() {
  if (!state.counts) return;
  if (shown !== wanted()) open(wanted());
  showHeader(SCREENS.get(shown).step);
  screen?.render?.();
  topOverlay()?.render?.();
}

async function poll() {
  try {
    if (!document.hidden || !shown) {
      await refreshState();
      await screen?.poll?.();
      showConnection(null);
    }
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    showConnection(error.message);
  } finally {
    setTimeout(poll, POLL_MILLISECONDS);
  }
}

// A handler returns false for a key that is not its own, which leaves that key to the browser.
addEventListener("keydown", (event) => {
  const key = keyOf(event);
  if (!key || event.defaultPrevented) return;
  const handler = key === "?" ? showKeys : (topOverlay() ?? screen)?.onKey;
  if (handler && handler(key, event) !== false) event.preventDefault();
});

// Any request that the studio refuses ends here, unless its screen has a better place for the message.
addEventListener("unhandledrejection", (event) => {
  if (!(event.reason instanceof Refusal)) return;
  event.preventDefault();
  complain(event.reason.message);
});

// A photo that is dropped beside Try's target would otherwise replace the page.
for (const name of ["dragover", "drop"]) {
  addEventListener(name, (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
}

addEventListener("hashchange", render);
changes.addEventListener("change", render);
onState(render);
poll();
