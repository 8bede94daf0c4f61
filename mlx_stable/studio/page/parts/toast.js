// One line of news at the foot of the page. An error stays until it is dismissed or replaced.

import { fill, h } from "../dom.js";

const NEWS_MILLISECONDS = 3500;
const toast = document.querySelector("#toast");
let timer = null;

export function tell(message) {
  clearTimeout(timer);
  fill(toast, h("p", {}, message));
  timer = setTimeout(() => fill(toast), NEWS_MILLISECONDS);
}

export function complain(message) {
  clearTimeout(timer);
  const dismiss = h("button", { type: "button", onclick: () => fill(toast) }, "Dismiss");
  fill(toast, h("p.failure", { role: "alert" }, h("span", {}, message), dismiss));
}
