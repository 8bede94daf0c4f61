// Review: a run's mistakes, the confusion table that filters them, and the labels that look wrong.

import { adopt, save, travel } from "../answers.js";
import { get, latestOnly } from "../api.js";
import { h, paint } from "../dom.js";
import { tag } from "../parts/classes.js";
import { answerText, photoGrid } from "../parts/grid.js";
import { retry } from "../parts/header.js";
import { isTyping } from "../parts/keys.js";
import { tell } from "../parts/toast.js";
import { button, emptyState, link, pager, runMenu, table, working } from "../parts/widgets.js";
import { state } from "../store.js";

export function reviewScreen(firstRun) {
  const query = { run: firstRun, expected: null, given: null, page: 1 };
  const fetchReview = latestOnly(() => get("review", query));
  const mistakes = photoGrid({ title: "Held-out photos", caption: mistakeCaption });
  const suspects = photoGrid({ title: "Suspect labels", caption: suspectCaption });
  const top = h("div.bar");
  const outcome = h("div");
  const figures = h("div.columns");
  const mistakesTop = h("div");
  const suspectsTop = h("div");
  let review = null;
  let loadedAt = null;

  const moment = () => JSON.stringify([state.version, state.latest_run, state.training]);
  const isPending = () => ["working", "waiting"].includes(review?.status);
  const filter = (expected, given) => load({ expected, given, page: 1 });

  async function load(change = {}) {
    Object.assign(query, change);
    loadedAt = moment();
    const reply = await fetchReview();
    if (!reply) return;
    review = reply;
    mistakes.show(adopt(review.photos));
    suspects.show(adopt(review.suspects));
    const { run, runs, status, message, scores, confusion, title, page, pages } = review;
    const about = review.suspects_message;
    paint(top, [run, runs], () => [
      h("h1", {}, "Review"),
      run && runMenu("Run", runs, run, (name) => load({ run: name, expected: null, given: null, page: 1 })),
      h("span.grow"),
      runs.length > 1 && link("Compare two runs", "compare"),
    ]);
    paint(outcome, [status, message], () =>
      status === "none"
        ? emptyState("No run to review yet", message, link("Go to Train", "train", "primary"))
        : progressOf(review, load),
    );
    paint(figures, [scores, confusion, query], () => [
      scores && h("section.panel.scores", {}, h("h3", {}, "Scores"), table(scores)),
      confusion && h(
        "section.panel",
        {},
        h("h3", {}, "Confusion: a number shows its photos"),
        confusionTable(confusion, query, filter),
      ),
    ]);
    paint(mistakesTop, [status, title, page, pages, query, review.total], () =>
      status === "ready" && mistakesHeading(),
    );
    paint(suspectsTop, about, () => about && [h("h2", {}, "Suspect labels"), h("p.quiet", {}, about)]);
  }

  function mistakesHeading() {
    const clear = query.expected !== null &&
      button("Show all mistakes", () => filter(null, null), { class: "plain" });
    const help = state.setup.kind === "label"
      ? "choose the photo and press its class's key, or open it with Space"
      : "open the photo and correct it";
    return [
      h(
        "div.bar",
        {},
        h("h2", {}, review.title),
        clear,
        h("span.grow"),
        pager(review, (page) => load({ page })),
      ),
      review.total > 0 && h("p.quiet", {}, `Where your own answer is the wrong one, ${help}.`),
    ];
  }

  async function correct(photo, answer) {
    tell((await save("confirm", photo, answer)).message);
    await load();
  }

  function mistakeCaption(photo) {
    const isLabel = state.setup.kind === "label";
    const isKnown = isLabel && state.setup.classes.some(({ name }) => name === photo.given);
    return [
      said("You", answerText(photo)),
      said("Model", isKnown ? tag(photo.given) : h("span.summary", {}, photo.given_text)),
      photo.wrong_fields.length > 0 && h("p.doubt", {}, `Differs in ${photo.wrong_fields.join(", ")}`),
      isKnown && photo.given !== photo.answer &&
        button("The model is right", () => correct(photo, photo.given)),
    ];
  }

  function suspectCaption(photo) {
    const choices = [
      button("Keep", () => correct(photo, photo.answer), { class: "grow" }),
      button("Change", () => correct(photo, photo.suggested), { class: "grow" }),
    ];
    return [
      said("You", answerText(photo)),
      said("Likelier", tag(photo.suggested)),
      h("div.bar", {}, choices),
    ];
  }

  async function undo(direction) {
    tell((await travel(direction)).message);
    await load();
  }

  function onKey(key, event) {
    if (isTyping(event.target)) return false;
    if (key === "undo" || key === "redo") return undo(key);
    const grid = [mistakes, suspects].find((one) => one.element.contains(event.target));
    return grid ? grid.onKey(key === "Enter" ? "Space" : key) : false;
  }

  return {
    element: h(
      "div.page", {}, top, outcome, figures, mistakesTop, mistakes.element, suspectsTop, suspects.element,
    ),
    load,
    poll: () => (isPending() || loadedAt !== moment()) && load(),
    render: () => [mistakes, suspects].forEach((grid) => grid.render()),
    onKey,
  };
}

/** The line that says how a scoring stands. `reload` is called after a failed one is started again. */
export function progressOf({ status, message }, reload) {
  if (status === "ready") return h("p.verdict.plain", {}, message);
  if (status !== "failed") return working(message);
  return h(
    "div.bar.failure",
    { role: "alert" },
    h("span.grow", {}, message),
    button("Try again", () => retry().then(() => reload())),
  );
}

export function said(who, what) {
  return h("div.said", {}, h("span.quiet", {}, who), h("div.answer", {}, what));
}

function confusionTable({ expected, given, counts }, query, filter) {
  function cell(row, column, photos, most) {
    if (!photos) return h("td.quiet", {}, "·");
    const isChosen = query.expected === row && query.given === column;
    const name = `You said ${row}, the model said ${column}: ${photos}`;
    const attributes = {
      class: row === column ? "right" : "wrong",
      "data-key": JSON.stringify([row, column]),
      "aria-label": name,
      title: name,
      "aria-pressed": isChosen,
    };
    const chooser = button(
      String(photos), () => (isChosen ? filter(null, null) : filter(row, column)), attributes,
    );
    chooser.style.setProperty("--share", photos / most);
    return h("td", {}, chooser);
  }
  const heading = (scope) => (name) => h("th", { scope, title: name }, name);
  const head = h("tr", {}, h("td.quiet", {}, "You ↓  Model →"), given.map(heading("col")));
  const rows = expected.map((row, at) =>
    h(
      "tr",
      {},
      heading("row")(row),
      given.map((column, across) => cell(row, column, counts[at][across], Math.max(...counts[at]))),
    ),
  );
  return h("div.scrolls", {}, h("table.confusion", {}, h("thead", {}, head), h("tbody", {}, rows)));
}
