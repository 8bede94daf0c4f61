// Label: a page of photos with their suggested answers, the least sure first.

import { accept, adopt, refresh, travel } from "../answers.js";
import { get, latestOnly } from "../api.js";
import { h, paint } from "../dom.js";
import { classList } from "../parts/classes.js";
import { photoGrid } from "../parts/grid.js";
import { showKeys } from "../parts/help.js";
import { isTyping } from "../parts/keys.js";
import { tell } from "../parts/toast.js";
import { button, count, emptyState, keyList, link, menu, pager } from "../parts/widgets.js";
import { state } from "../store.js";

const VIEWS = { todo: "To do", confirmed: "Confirmed", skipped: "Skipped", all: "All" };
const SETTINGS = { fields: "Fields", text: "Question" };
const FIRST_STEPS = {
  label: "Press each photo's class key, and then Enter. From the next page on, answers are suggested.",
  multilabel: "Switch each photo's classes on with their keys, move with the arrows, and then press Enter.",
  other: "Open a photo with Space or a click, correct its answer, and press Enter for the next one.",
};

export function labelScreen() {
  const { kind } = state.setup;
  const hasClasses = kind === "label" || kind === "multilabel";
  const query = { show: "todo", class: "", page: 1 };
  const fetchPage = latestOnly(() => get("photos", query));
  const grid = photoGrid({ title: "Photos", onMove: render });
  const classes = classList({ chosen: () => [grid.current()?.answer].flat(), onChoose: grid.setClass });
  const views = h("div.stack.tight");
  const tools = h("div.bar.tools");
  const empty = h("div");
  const advice = h("p.advice", { hidden: true }, FIRST_STEPS[kind] ?? FIRST_STEPS.other);
  let listing = null;
  let version = null;
  let isAccepting = false;

  async function load(change = {}) {
    Object.assign(query, change);
    version = state.version;
    const reply = await fetchPage();
    if (!reply) return;
    listing = reply;
    query.page = reply.page;
    grid.show(adopt(reply.photos));
    grid.focus(0);
    advice.hidden = state.counts.confirmed > 0;
    render();
  }

  // The photos stay in place while suggestions arrive, so that none moves from under the person's hand.
  async function poll() {
    if (version === state.version) return;
    version = state.version;
    await (grid.photos().length ? refresh(grid.photos()) : load());
  }

  async function acceptPage() {
    if (isAccepting || !grid.photos().length) return;
    isAccepting = true;
    try {
      const isSettled = grid.photos().every(({ status }) => status === "confirmed" || status === "skipped");
      const { message } = await accept(grid.photos());
      if (!isSettled) tell(message);
      await load({ page: query.show === "todo" ? 1 : Math.min(query.page + 1, listing.pages) });
    } finally {
      isAccepting = false;
    }
  }

  async function undo(direction) {
    const { photos, message } = await travel(direction);
    if (!photos.every((photo) => grid.photos().includes(photo))) grid.show(photos);
    grid.focus(grid.photos().indexOf(photos[0]));
    tell(message);
  }

  function turn(page) {
    return page >= 1 && page <= listing?.pages && load({ page });
  }

  function onKey(key, event) {
    if (key === "Escape") return grid.focus();
    if (isTyping(event.target)) return false;
    if (key === "Enter") return event.repeat || acceptPage();
    if (key === "undo" || key === "redo") return undo(key);
    if (key === "/") return classes.find();
    const step = { "[": -1, PageUp: -1, "]": 1, PageDown: 1 }[key];
    return step ? turn(query.page + step) : grid.onKey(key);
  }

  function viewList() {
    const { counts } = state;
    const row = ([show, title]) =>
      h(
        "button.row",
        {
          type: "button",
          "data-key": show,
          "aria-pressed": show === query.show,
          onclick: () => load({ show, page: 1 }),
        },
        h("span.grow", {}, title),
        h("span.quiet", {}, count(counts[show] ?? counts.photos)),
      );
    const progress = h("progress", {
      max: counts.photos,
      value: counts.photos - counts.todo,
      "aria-label": "Photos done",
    });
    return [h("div", {}, Object.entries(VIEWS).map(row)), progress];
  }

  function toolbar() {
    const choices = [["", "Every class"], ...state.setup.classes.map(({ name }) => [name, name])];
    return [
      h("h1", {}, VIEWS[query.show]),
      choices.length > 1 &&
        menu("Show one class", choices, query.class, (name) => load({ class: name, page: 1 })),
      listing && pager(listing, turn),
      h("span.grow"),
      button("Undo", () => undo("undo"), {
        class: "plain",
        hint: "Z",
        disabled: !state.undo,
        title: state.undo,
      }),
      button("Redo", () => undo("redo"), { class: "plain", disabled: !state.redo, title: state.redo }),
      button("Accept page", acceptPage, { class: "primary", hint: "↵", disabled: !grid.photos().length }),
    ];
  }

  function nothingHere() {
    const isDone = query.show === "todo" && state.counts.todo === 0;
    const onward = isDone
      ? link("Go to Train", "train", "primary")
      : button("Show what is to do", () => load({ show: "todo", class: "", page: 1 }));
    return emptyState(isDone ? "All done" : "No photos here", listing.empty, onward);
  }

  function render() {
    const isEmpty = listing !== null && !grid.photos().length;
    grid.render();
    grid.element.hidden = isEmpty;
    if (hasClasses) classes.render();
    paint(views, [state.counts, query.show], viewList);
    paint(tools, [query, listing?.pages, isEmpty, state.undo, state.redo, state.setup.classes], toolbar);
    paint(empty, [isEmpty, listing?.empty, query, state.counts.todo], () => isEmpty && nothingHere());
  }

  const hints = [
    hasClasses && ["1 2 3", "Set the class"],
    ["Space", hasClasses ? "Enlarge" : "Open and edit"],
    ["Enter", "Accept the page"],
    ["S", "Skip"],
  ];
  const side = h(
    "aside",
    {},
    views,
    h("div.bar", {}, h("h3.grow", {}, SETTINGS[kind] ?? "Classes"), link("Edit", "setup", "plain")),
    hasClasses
      ? classes.element
      : h("div.class-list", {}, whatIsLearned().map((text) => h("p.learned", {}, text))),
    h(
      "div.hints",
      {},
      keyList(hints.filter(Boolean)),
      button("All keys", showKeys, { class: "plain", hint: "?" }),
    ),
  );
  return {
    element: h("div.labelling", {}, side, h("section", {}, tools, advice, grid.element, empty)),
    load,
    poll,
    render,
    onKey,
  };
}

function whatIsLearned() {
  const { kind, classes, fields, question } = state.setup;
  return kind === "text" ? [question] : [...classes, ...fields].map(({ name }) => name);
}
