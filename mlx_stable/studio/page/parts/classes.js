// A class as a coloured tag, and the list from which one is chosen.

import { h, paint } from "../dom.js";
import { state } from "../store.js";
import { count } from "./widgets.js";

const HUES = 10;
const KEYED_CLASSES = 10;

export function hue(name) {
  const index = state.setup.classes.findIndex((one) => one.name === name);
  return index < 0 ? "" : `hue-${index % HUES}`;
}

export function tag(name) {
  return h("span.tag", { class: hue(name), title: name }, name);
}

export function classOfKey(key) {
  return state.setup.classes.find((one) => one.key === key)?.name;
}

/** The answer of a photo with several labels, after `name` is switched on or off. */
export function toggled(names, name) {
  return names?.includes(name) ? names.filter((one) => one !== name) : [...(names ?? []), name];
}

/** `chosen` gives the names that are on. Where the keys do not reach every class, a search box does. */
export function classList({ chosen, onChoose }) {
  const list = h("div.class-list");
  const search = h("input", {
    type: "search",
    placeholder: "Find a class  /",
    "aria-label": "Find a class",
    oninput: render,
    onkeydown,
  });

  function matches() {
    const wanted = search.value.toLowerCase();
    const found = state.setup.classes.filter(({ name }) => name.toLowerCase().includes(wanted));
    return found.sort((a, b) => (b.name.toLowerCase() === wanted) - (a.name.toLowerCase() === wanted));
  }

  function choose(name) {
    search.value = "";
    onChoose(name);
    render();
  }

  function onkeydown(event) {
    if (event.key !== "Enter" || event.isComposing) return;
    event.preventDefault();
    if (search.value && matches().length) choose(matches()[0].name);
  }

  function row({ name, key }) {
    const photos = Object.hasOwn(state.class_counts, name) ? state.class_counts[name] : 0;
    return h(
      "button.row",
      {
        type: "button",
        class: hue(name),
        title: name,
        "data-key": `class ${name}`,
        "aria-pressed": chosen().includes(name),
        onclick: () => choose(name),
      },
      h("kbd", {}, key ?? "·"),
      h("span.line.grow", {}, name),
      h("span.quiet", { title: "Confirmed photos" }, count(photos)),
    );
  }

  function render() {
    search.hidden = state.setup.classes.length <= KEYED_CLASSES;
    const found = matches();
    paint(list, [found, chosen(), state.class_counts], () =>
      found.length ? found.map(row) : h("p.quiet", {}, "No class matches."),
    );
  }

  return { element: h("div.classes", {}, search, list), render, find: () => search.focus() };
}
