// Try: the answer for a photo that is dropped, pasted or chosen, and the commands that use the adapter.

import { get, latestOnly, Refusal, upload } from "../api.js";
import { fill, h, paint } from "../dom.js";
import { hue } from "../parts/classes.js";
import { answerText } from "../parts/grid.js";
import { boxOutline, picture } from "../parts/picture.js";
import { button, command, percent, runMenu, table, working } from "../parts/widgets.js";
import { state } from "../store.js";

const MOST_CLASSES = 8;

export function tryScreen(firstRun) {
  const query = { run: firstRun };
  const fetchOffer = latestOnly(() => get("try", query));
  const fetchAnswer = latestOnly((file) => upload("try", query, file).catch((refusal) => ({ refusal })));
  const top = h("div");
  const commands = h("div");
  const preview = h("div.preview");
  const result = h(
    "div.stack",
    { "aria-live": "polite" },
    h("p.quiet", {}, "The answer appears here. The photo is not kept."),
  );
  const input = h("input", {
    type: "file",
    accept: "image/*,.heic,.heif",
    hidden: true,
    "aria-label": "Photo",
    onchange,
  });
  const chooser = button("Choose a photo", () => input.click(), { class: "primary" });
  let lastFile = null;
  let loadedAt = null;

  const moment = () => JSON.stringify([state.latest_run, state.training]);

  async function load() {
    loadedAt = moment();
    const offer = await fetchOffer();
    if (!offer) return;
    chooser.disabled = !offer.can_answer;
    paint(top, offer, ({ run, runs, message }) => [
      h("div.bar", {}, h("h1", {}, "Try a photo"), run && runMenu("Run", runs, run, chooseRun)),
      h("p.quiet", {}, message),
    ]);
    paint(commands, offer.commands, (all) =>
      all.length > 0 && h(
        "section.panel.stack",
        {},
        h("h2", {}, "Put it to work"),
        all.map((one) => command(one.command, one.title)),
      ),
    );
  }

  function chooseRun(run) {
    query.run = run;
    return Promise.all([load(), ask(lastFile)]);
  }

  async function ask(file) {
    if (!file) return;
    lastFile = file;
    fill(preview);
    fill(result, working(`Looking at ${file.name}…`));
    const reply = await fetchAnswer(file);
    if (!reply) return;
    if (reply.refusal && !(reply.refusal instanceof Refusal)) throw reply.refusal;
    if (reply.refusal) return fill(result, h("p.failure", { role: "alert" }, reply.refusal.message));
    const { element: image, layer } = picture(reply.image, file.name);
    if (state.setup.kind === "boxes") fill(layer, (reply.answer ?? []).map((box) => boxOutline(box)));
    fill(preview, image);
    fill(result, answerOf(reply));
  }

  function onchange() {
    const [file] = input.files;
    input.value = ""; // So that the same file can be chosen again.
    return ask(file);
  }

  function ondrop(event) {
    target.classList.remove("over");
    return ask(event.dataTransfer.files[0]);
  }

  const target = h(
    "div.target",
    {},
    preview,
    h("div.bar", {}, chooser, h("span.quiet", {}, "or drop or paste one here")),
    input,
  );
  const handlers = {
    ondrop,
    ondragover: () => target.classList.add("over"),
    ondragleave: () => target.classList.remove("over"),
  };
  const halves = h("div.halves", {}, target, h("section.panel.result", {}, result));
  const element = h("div.page", handlers, top, halves, commands);
  document.onpaste = (event) => void (element.isConnected && ask(event.clipboardData.files[0]));
  return { element, load, poll: () => loadedAt !== moment() && load() };
}

function answerOf(reply) {
  const { answer, text, run, confidence, note, probabilities, row } = reply;
  const sureness = confidence === null ? "" : `, ${percent(confidence)} sure`;
  const plain = answer === null || !["label", "multilabel"].includes(state.setup.kind);
  const whole = h("p.printed", {}, typeof answer === "string" ? answer : text);
  return [
    h("h3", {}, `Answer of ${run ?? "the base model"}${sureness}`),
    answer !== null && state.setup.kind === "fields"
      ? fieldsOf(reply)
      : h("div.answer.large", {}, plain ? whole : answerText(reply)),
    answer === null &&
      h("p.doubt", {}, "This answer lacks the form that you set up. More training may help."),
    note && h("p.doubt", {}, note),
    probabilities && [
      h("h3", {}, "The model's own probabilities, before calibration"),
      h("div.shares", {}, probabilities.slice(0, MOST_CLASSES).map(share)),
    ],
    h(
      "details",
      {},
      h("summary", {}, "The row that predict writes"),
      h("pre", {}, JSON.stringify(row, null, 2)),
    ),
  ];
}

function share({ name, probability }) {
  return [
    h("span.line", {}, name),
    h("progress", { class: hue(name), max: 1, value: probability, "aria-label": name }),
    h("span.quiet", {}, percent(probability)),
  ];
}

function fieldsOf({ answer, doubtful }) {
  function valueOf({ name, type, columns }) {
    if (type !== "items") return answer[name] || "–";
    const header = columns.map((column) => column.name);
    return table({ header, rows: (answer[name] ?? []).map((item) => header.map((column) => item[column])) });
  }
  const pair = (field) => [
    h("dt.quiet", {}, field.name),
    h("dd", { class: doubtful.includes(field.name) ? "doubt" : "" }, valueOf(field)),
  ];
  return h("dl.values", {}, state.setup.fields.map(pair));
}
