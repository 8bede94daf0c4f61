// The list of keys, which "?" opens.

import { h } from "../dom.js";
import { openOverlay, topOverlay } from "./overlay.js";
import { button, keyList } from "./widgets.js";

const TITLE = "Keys";
const GROUPS = {
  "In the grid": [
    ["← ↑ → ↓", "Choose a photo"],
    ["1 … 0", "Set its class"],
    ["/", "Find a class by name"],
    ["Space", "Open the photo"],
    ["Enter", "Accept the page"],
    ["S", "Skip, or bring back"],
    ["R", "Put back in To do"],
    ["[ ]", "Turn the page"],
    ["Z", "Undo"],
    ["⇧ Z", "Redo"],
  ],
  "In an open photo": [
    ["Enter", "Confirm, and go on"],
    ["⇧ Enter", "Start a new line"],
    ["Tab", "Go to the next field"],
    ["PgUp PgDn", "Go to another photo"],
    ["Esc", "Close"],
  ],
  "With boxes": [
    ["N", "Add a box"],
    ["← ↑ → ↓", "Move it"],
    ["⇧ ← ↑ → ↓", "Resize it"],
    ["1 … 0", "Set its class"],
    ["Delete", "Remove it"],
    ["⇧ drag", "Draw inside a box"],
  ],
};

export function showKeys() {
  if (topOverlay()?.title === TITLE) return topOverlay().close();
  const groups = Object.entries(GROUPS).map(([title, keys]) =>
    h("section", {}, h("h3", {}, title), keyList(keys)),
  );
  const onDismiss = () => close();
  const element = h(
    "div.help.panel",
    {},
    h("div.bar", {}, h("h2.grow", {}, TITLE), button("Close", onDismiss, { hint: "Esc" })),
    h("div.columns", {}, groups),
  );
  const close = openOverlay({
    element,
    title: TITLE,
    onDismiss,
    onKey: (key) => key === "Escape" && onDismiss(),
  });
}
