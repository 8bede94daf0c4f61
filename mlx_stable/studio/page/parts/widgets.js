// Small pieces that several screens use.

import { h } from "../dom.js";
import { complain, tell } from "./toast.js";

export const count = (number) => number.toLocaleString("en");
export const percent = (share) => `${Math.round(100 * share)}%`;

/** `hint` is the key that does the same. */
export function button(text, onclick, { hint, ...attributes } = {}) {
  const key = hint && h("kbd", { "aria-hidden": true }, hint);
  return h("button", { type: "button", "data-key": text, onclick, ...attributes }, text, key);
}

export function link(text, screen, look = "") {
  return h("a.button", { href: `#${screen}`, class: look, "data-key": text }, text);
}

/** `choices` are pairs of a value and its title. */
export function menu(name, choices, value, onChoose, attributes = {}) {
  const options = choices.map(([choice, title]) =>
    h("option", { value: choice, selected: choice === value }, title),
  );
  const onchange = (event) => onChoose(event.target.value);
  return h("select", { "aria-label": name, "data-key": name, onchange, ...attributes }, options);
}

export function runMenu(name, runs, run, onChoose) {
  return menu(name, runs.map((one) => [one, one]), run, onChoose);
}

export function table({ header, rows }) {
  const head = h("tr", {}, header.map((text) => h("th", { scope: "col" }, text)));
  const body = rows.map((row) => h("tr", {}, row.map((text) => h("td", {}, text))));
  return h("div.scrolls", {}, h("table.figures", {}, h("thead", {}, head), h("tbody", {}, body)));
}

export function command(text, title = "The same from a terminal") {
  async function copy() {
    try {
      await navigator.clipboard.writeText(text);
      tell("Copied the command.");
    } catch {
      complain("This browser does not let the page copy. Select the command, and copy it yourself.");
    }
  }
  // A browser would otherwise break a line between a flag's hyphens.
  const words = text.split(/(?<= )/).map((word) => h("span", {}, word));
  const copier = button("Copy", copy, {
    class: "plain",
    "data-key": `Copy ${title}`,
    "aria-label": `Copy: ${title}`,
  });
  return h(
    "div.command", {}, h("div.bar", {}, h("span.quiet.grow", {}, title), copier), h("code", {}, words),
  );
}

export function emptyState(title, message, ...actions) {
  return h("div.empty", {}, h("h2", {}, title), h("p", {}, message), h("div.bar", {}, actions));
}

export function working(message) {
  return h("p.working", {}, h("span.spinner"), message);
}

export function pager({ page, pages }, turn) {
  const turner = (text, name, to) =>
    button(text, () => turn(to), {
      class: "plain",
      "aria-label": name,
      title: name,
      disabled: to < 1 || to > pages,
    });
  const place = h("span.quiet", {}, `Page ${count(page)} of ${count(pages)}`);
  return pages > 1 && h(
    "div.pager", {}, turner("‹", "Previous page", page - 1), place, turner("›", "Next page", page + 1),
  );
}

/** `keys` are pairs of keys, with spaces between them, and what they do. */
export function keyList(keys) {
  const row = ([names, effect]) => [
    h("dt", {}, names.split(" ").map((name) => h("kbd", {}, name))),
    h("dd", {}, effect),
  ];
  return h("dl.keys", {}, keys.map(row));
}
