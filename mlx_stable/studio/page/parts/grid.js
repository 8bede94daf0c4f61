// A grid of photos, one of which is chosen. Label, Review and the comparison all use it.

import { save } from "../answers.js";
import { fill, h, paint } from "../dom.js";
import { state } from "../store.js";
import { classOfKey, tag, toggled } from "./classes.js";
import { openEditor } from "./editor.js";
import { boxOutline, picture } from "./picture.js";
import { tell } from "./toast.js";
import { percent } from "./widgets.js";

const MARKS = { confirmed: "✓ Confirmed", edited: "Edited", skipped: "Skipped" };

/** `caption` gives what stands under a photo, and `onMove` is told when another photo is chosen. */
export function photoGrid({ title, caption = answerLine, onMove = () => {} }) {
  const element = h("ul.grid", { "aria-label": title });
  let cards = [];
  let index = 0;

  const photos = () => cards.map((card) => card.photo);
  const current = () => cards[index]?.photo;
  const hasClasses = () => ["label", "multilabel"].includes(state.setup.kind);

  function makeCard(photo) {
    const { element: image, layer } = picture(photo.thumbnail, photo.name);
    const card = { photo, layer, mark: h("div"), text: h("div.caption") };
    const onfocusin = () => choose(cards.indexOf(card));
    // With classes, a click only chooses the photo, since the next click is on a class.
    const opening = {
      [hasClasses() ? "ondblclick" : "onclick"]: (event) => !event.target.closest("button") && open(),
    };
    card.element = h(
      "li.card",
      { title: photo.name, "aria-label": photo.name, onfocusin, ...opening },
      image,
      card.mark,
      card.text,
    );
    return card;
  }

  function show(fresh) {
    const hadFocus = element.contains(document.activeElement);
    if (fresh.length !== cards.length || fresh.some((photo, at) => photo !== cards[at].photo)) {
      cards = fresh.map((photo) => cards.find((card) => card.photo === photo) ?? makeCard(photo));
      fill(element, cards.map((card) => card.element));
      index = Math.max(0, Math.min(index, cards.length - 1));
      if (hadFocus) focus();
    }
    render();
  }

  function render() {
    for (const [at, { photo, element: card, layer, mark, text }] of cards.entries()) {
      card.tabIndex = at === index ? 0 : -1;
      card.dataset.status = photo.status;
      card.setAttribute("aria-current", at === index);
      paint(mark, photo.status, (status) => MARKS[status] && h("span.mark", {}, MARKS[status]));
      paint(text, [photo, state.setup.classes], () => caption(photo));
      if (state.setup.kind === "boxes") {
        paint(layer, photo.answer ?? [], (boxes) => boxes.map((box) => boxOutline(box)));
      }
    }
  }

  function choose(at) {
    index = at;
    render();
    onMove();
  }

  function focus(at = index) {
    if (!cards[at]) return;
    choose(at);
    cards[at].element.focus();
  }

  function open() {
    openEditor(photos(), index, focus);
  }

  function setClass(name) {
    const photo = current();
    if (!photo) return;
    const isSingle = state.setup.kind === "label";
    focus(isSingle ? Math.min(index + 1, cards.length - 1) : index);
    return isSingle ? save("confirm", photo, name) : save("edit", photo, toggled(photo.answer, name));
  }

  async function setAside(action) {
    const photo = current();
    if (action === "skip") focus(index + 1);
    tell((await save(action, photo)).message);
  }

  function onKey(key) {
    if (!cards.length) return false;
    const columns = getComputedStyle(element).gridTemplateColumns.split(" ").length;
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[key];
    if (step) return focus(cards[index + step] ? index + step : index);
    if (key === "Space") return open();
    if (key === "s") return setAside(current().status === "skipped" ? "reopen" : "skip");
    if (key === "r") return setAside("reopen");
    return hasClasses() && classOfKey(key) !== undefined && setClass(classOfKey(key));
  }

  return { element, show, render, focus, photos, current, setClass, onKey };
}

export function answerLine(photo) {
  const isSuggested = photo.status === "suggested";
  const sureness = isSuggested && photo.confidence !== null &&
    h("span.quiet", { title: `Suggested by ${photo.source}` }, percent(photo.confidence));
  return [
    h("div.bar", {}, h("div.answer.grow", {}, answerText(photo)), sureness),
    photo.note && h("p.doubt.summary", { title: photo.note }, photo.note),
  ];
}

export function answerText({ answer, text }) {
  const { kind } = state.setup;
  if (answer === null) return h("span.quiet", {}, "No answer yet");
  if (kind === "label") return tag(answer);
  if (kind === "multilabel") {
    return answer.length ? answer.map(tag) : h("span.quiet", {}, "None of the classes");
  }
  return h("span.summary", {}, text);
}
