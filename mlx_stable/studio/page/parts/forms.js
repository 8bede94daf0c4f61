// The editor's forms for classes and for free text.

import { h } from "../dom.js";
import { state } from "../store.js";
import { classList, classOfKey, toggled } from "./classes.js";

export function labelsForm({ photo, onEdit, onDone }) {
  const isSingle = state.setup.kind === "label";
  let answer = photo.answer ?? (isSingle ? null : []);
  const list = classList({ chosen: () => [answer].flat(), onChoose });
  const focus = () => list.element.focus();
  list.element.tabIndex = -1;

  function onChoose(name) {
    answer = isSingle ? name : toggled(answer, name);
    focus();
    return isSingle ? onDone() : onEdit();
  }

  function onKey(key) {
    if (key === "/") return list.find();
    return classOfKey(key) !== undefined && onChoose(classOfKey(key));
  }

  return { element: list.element, answer: () => answer, focus, onKey, render: list.render };
}

export function textForm({ photo, onEdit }) {
  const box = h("textarea.free", {
    value: photo.answer ?? "",
    "aria-label": "Answer",
    "data-key": "answer",
    placeholder: "Type the answer",
    oninput: onEdit,
  });
  const element = h("div.stack", {}, box, h("p.quiet", {}, "Shift and Enter start a new line."));
  return { element, answer: () => box.value, focus: () => box.focus() };
}
