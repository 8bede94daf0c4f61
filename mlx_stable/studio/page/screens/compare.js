// Two runs side by side: what `compare` prints, and the photos on which they differ.

import { adopt } from "../answers.js";
import { get, latestOnly } from "../api.js";
import { h, paint } from "../dom.js";
import { answerText, photoGrid } from "../parts/grid.js";
import { command, emptyState, link, runMenu, table } from "../parts/widgets.js";
import { progressOf, said } from "./review.js";

export function compareScreen() {
  const pair = { a: null, b: null };
  const fetchComparison = latestOnly(() => get("compare", pair));
  const grid = photoGrid({ title: "Photos on which the runs differ", caption });
  const top = h("div.bar");
  const outcome = h("div");
  const details = h("div.stack");
  let runs = [];
  let status = null;

  async function load() {
    ({ runs } = await get("try"));
    if (runs.length > 1) return compare({ a: runs[1], b: runs[0] });
    paint(outcome, null, () =>
      emptyState(
        "Nothing to compare yet", "A comparison needs two runs.", link("Go to Train", "train", "primary"),
      ),
    );
  }

  async function compare(change = {}) {
    Object.assign(pair, change);
    paint(top, pair, () => [
      h("h1", {}, "Compare"),
      chooser("First run", "a", "b"),
      "with",
      chooser("Second run", "b", "a"),
      h("span.grow"),
      link("Back to Review", "review"),
    ]);
    const reply = await fetchComparison();
    if (!reply) return;
    status = reply.status;
    paint(outcome, [status, reply.message], () => progressOf(reply, compare));
    paint(details, [reply.blocks, reply.command, reply.photos.length], () => [
      h(
        "section.panel.stack",
        {},
        reply.blocks.map((block) => (block.table ? table(block.table) : h("p.printed", {}, block.text))),
        command(reply.command),
      ),
      reply.photos.length > 0 && h("h2", {}, "Where they differ"),
    ]);
    grid.show(adopt(reply.photos));
  }

  // Choosing the run that is on the other side swaps the two.
  function chooser(title, side, other) {
    return runMenu(title, runs, pair[side], (name) =>
      compare({ [side]: name, [other]: name === pair[other] ? pair[side] : pair[other] }),
    );
  }

  function caption(photo) {
    const answer = (text, isRight) =>
      h("span.summary", { class: isRight ? "right" : "wrong" }, `${isRight ? "✓" : "✗"} ${text}`);
    return [
      said("You", answerText(photo)),
      said(pair.a, answer(photo.a_text, photo.a_is_right)),
      said(pair.b, answer(photo.b_text, photo.b_is_right)),
    ];
  }

  return {
    element: h("div.page", {}, top, outcome, details, grid.element),
    load,
    poll: () => ["working", "waiting"].includes(status) && compare(),
    render: grid.render,
    onKey: (key, event) => grid.element.contains(event.target) && grid.onKey(key === "Enter" ? "Space" : key),
  };
}
