// A dialog over the page. It is no <dialog>, whose top layer would cover the toast and make it inert.

import { h } from "../dom.js";

const app = document.querySelector("#app");
const stack = [];

export function topOverlay() {
  return stack.at(-1);
}

/** `overlay` is `{ element, title, onKey, onDismiss, render? }`. Returns what closes it. */
export function openOverlay(overlay) {
  const opener = document.activeElement;
  const beneath = topOverlay()?.backdrop ?? app;
  const onpointerdown = (event) => event.target === backdrop && overlay.onDismiss();
  const backdrop = h(
    "div.backdrop",
    { role: "dialog", "aria-modal": true, "aria-label": overlay.title, onpointerdown },
    overlay.element,
  );
  const entry = { ...overlay, backdrop, close };

  function close() {
    if (!stack.includes(entry)) return;
    stack.splice(stack.indexOf(entry), 1);
    backdrop.remove();
    beneath.inert = false;
    opener?.focus({ preventScroll: true });
  }

  stack.push(entry);
  beneath.inert = true;
  document.body.append(backdrop);
  overlay.element.tabIndex = -1;
  overlay.element.focus();
  return close;
}

export function closeOverlays() {
  while (stack.length) topOverlay().close();
}
