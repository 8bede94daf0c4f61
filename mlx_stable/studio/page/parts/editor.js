// The enlarged photo, with its answer beside it. Each change is saved, and Enter confirms and goes on.
//
// A form is `{ element, answer, focus, onKey?, render? }`. It edits a copy of the answer, and calls `onEdit`.

import { hold, save, travel } from "../answers.js";
import { Refusal } from "../api.js";
import { fill, h, keepingFocus, paint } from "../dom.js";
import { state } from "../store.js";
import { boxesForm } from "./boxes.js";
import { fieldsForm, markFault } from "./fields.js";
import { labelsForm, textForm } from "./forms.js";
import { openOverlay } from "./overlay.js";
import { picture } from "./picture.js";
import { tell } from "./toast.js";
import { button } from "./widgets.js";

const FORMS = {
  label: labelsForm,
  multilabel: labelsForm,
  text: textForm,
  fields: fieldsForm,
  boxes: boxesForm,
};
const STATUSES = {
  empty: "No answer yet",
  edited: "Saved, not confirmed yet",
  confirmed: "✓ Confirmed",
  skipped: "Skipped",
};
const PAUSE_MILLISECONDS = 700;

/** `onClose` gets the index of the photo that was open last. */
export function openEditor(photos, start, onClose) {
  const heading = h("div.bar.grow");
  const stage = h("div.stage");
  const status = h("div");
  const body = h("div.form");
  const fault = h("p.failure", { role: "alert" });
  let index, photo, layer, form, timer;
  let builtFrom; // The answer that the form was made from, or null once the person has changed the form.
  let release = null; // Set while the form holds a change that has not been sent.
  let revision; // The photo's revision that the form shows, or null while the form is being saved.
  let saving = Promise.resolve(true);
  let isBusy = false;

  function go(to) {
    index = to;
    photo = photos[index];
    const main = picture(photo.image, photo.name);
    layer = main.layer;
    fill(stage, main.element, photo.more_images.map((address) => picture(address, photo.name).element));
    stage.classList.remove("zoomed");
    fill(
      heading, h("h2.line", {}, photo.name), h("span.quiet.whole", {}, `${index + 1} of ${photos.length}`),
    );
    build();
    form.focus();
    if (photos[index + 1]) new Image().src = photos[index + 1].image;
  }

  function build() {
    builtFrom = JSON.stringify(photo.answer);
    revision = photo.revision;
    keepingFocus(element, () => {
      form = FORMS[state.setup.kind]({ photo, layer, onEdit, onDone: confirm });
      fill(
        body,
        h("p.question", {}, photo.question ?? (state.setup.kind === "text" ? state.setup.question : "")),
        form.element,
      );
    });
    if (!element.contains(document.activeElement)) element.focus();
    showFault(null);
    render();
  }

  function render() {
    const hasNewSuggestion = builtFrom !== null && builtFrom !== JSON.stringify(photo.answer);
    const wasChangedElsewhere = !release && revision !== null && revision !== photo.revision;
    if (hasNewSuggestion || wasChangedElsewhere) return build();
    const text = release ? "Editing…" : (STATUSES[photo.status] ?? `Suggested by ${photo.source}`);
    paint(status, [text, photo.note], () => [
      h("p.quiet", {}, text),
      photo.note && h("p.doubt", {}, photo.note),
    ]);
    form.render?.();
  }

  function onEdit() {
    builtFrom = null;
    release ??= hold(photo);
    clearTimeout(timer);
    timer = setTimeout(flush, PAUSE_MILLISECONDS);
    render();
  }

  /** Resolves to whether the form's answer is on disk. */
  function flush() {
    return release ? send("edit") : saving;
  }

  function send(action) {
    builtFrom = null;
    revision = null;
    const sent = save(action, photo, form.answer());
    clearTimeout(timer);
    release?.();
    release = null;
    const outcome = sent.then(() => showFault(null), showFault).finally(() => {
      if (saving === outcome) revision = photo.revision;
    });
    saving = outcome;
    return outcome;
  }

  function showFault(refusal) {
    if (refusal && !(refusal instanceof Refusal)) throw refusal;
    if (refusal?.photos.length) build(); // Another tab has changed this photo, so its answer is shown.
    fault.textContent = refusal?.message ?? "";
    markFault(body, refusal?.field);
    return !refusal;
  }

  /** A refused change keeps the photo open once. Leaving a second time gives the change up. */
  async function leave(to, finish = flush) {
    if (isBusy) return;
    isBusy = true;
    const isSaved = await finish().finally(() => (isBusy = false));
    saving = Promise.resolve(true);
    if (!isSaved) return stay();
    if (photos[to]) return go(to);
    close();
    onClose(index);
  }

  function stay() {
    body.querySelector("[aria-invalid=true]")?.focus();
    tell("This change is not saved. Correct it, or press Esc to give it up.");
  }

  function confirm() {
    if (form.answer() === null) return tell("Choose a class first.");
    return leave(index + 1, () => send("confirm"));
  }

  async function skip() {
    await flush();
    await leave(index + 1, () => save("skip", photo).then(() => true));
  }

  async function undo(direction) {
    await flush();
    const reply = await travel(direction);
    tell(reply.message);
    const changed = photos.indexOf(reply.photos[0]);
    go(changed < 0 ? index : changed);
  }

  const dismiss = () => leave(-1);
  const turn = (step) => photos[index + step] && leave(index + step);
  const zoom = () => stage.classList.toggle("zoomed");

  function onKey(key, event) {
    if (form.onKey && form.onKey(key, event) !== false) return;
    if (key === "Escape") return dismiss();
    if (key === "Enter") return event.repeat || confirm();
    if (key === "s") return skip();
    if (key === "undo" || key === "redo") return undo(key);
    const step = { ArrowLeft: -1, PageUp: -1, ArrowRight: 1, PageDown: 1 }[key];
    return step ? turn(step) : false;
  }

  const tools = [
    button("‹", () => turn(-1), { class: "plain", "aria-label": "Previous photo" }),
    button("›", () => turn(1), { class: "plain", "aria-label": "Next photo" }),
    button("Zoom", zoom, { class: "plain" }),
    button("Close", dismiss, { class: "plain", hint: "Esc" }),
  ];
  const actions = h(
    "div.bar", {}, button("Skip", skip), button("Confirm", confirm, { class: "primary grow", hint: "↵" }),
  );
  const side = h("div.side", {}, body, h("footer", {}, fault, status, actions));
  const element = h(
    "div.editor.panel", { "data-kind": state.setup.kind }, h("div.bar.top", {}, heading, tools), stage, side,
  );
  if (state.setup.kind !== "boxes") {
    stage.addEventListener("mousedown", (event) => event.preventDefault()); // The field keeps the focus.
    stage.addEventListener("click", (event) => zoomAt(event, stage, zoom));
  }
  const close = openOverlay({
    element,
    title: "The photo and its answer",
    onKey,
    onDismiss: dismiss,
    render,
  });
  go(start);
}

/** Zooms so that the point that was clicked comes to the middle. */
function zoomAt(event, stage, zoom) {
  const frame = event.target.closest(".frame");
  if (!frame || !stage.contains(frame)) return;
  const { left, top, width, height } = frame.getBoundingClientRect();
  const view = frame.parentElement;
  zoom();
  view.scrollLeft = ((event.clientX - left) / width) * frame.offsetWidth - view.clientWidth / 2;
  view.scrollTop = ((event.clientY - top) / height) * frame.offsetHeight - view.clientHeight / 2;
}
