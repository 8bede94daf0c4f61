// A run's loss, in training and on the held-out photos.

import { h, svg } from "../dom.js";

const PLOT = { left: 46, right: 628, top: 10, bottom: 196 };
const LINES = { train: "Training loss", validation: "Held-out loss" };
const MOST_DOTS = 30;

export function curve(points, steps) {
  const all = [...points.train, ...points.validation];
  if (!all.length) return null;
  const lastStep = Math.max(steps ?? 1, ...all.map(([step]) => step));
  const ticks = roundTicks(Math.max(...all.map(([, loss]) => loss)) || 1);
  const x = (step) => PLOT.left + ((PLOT.right - PLOT.left) * step) / lastStep;
  const y = (loss) => PLOT.bottom - ((PLOT.bottom - PLOT.top) * loss) / ticks.at(-1);
  const text = (words, across, down, anchor) =>
    svg("text", { x: across, y: down, "text-anchor": anchor }, words);

  const rules = ticks.map((loss) => [
    svg("line", { x1: PLOT.left, x2: PLOT.right, y1: y(loss), y2: y(loss) }),
    text(loss, PLOT.left - 8, y(loss) + 4, "end"),
  ]);
  const ends = [
    text("0", PLOT.left, PLOT.bottom + 18, "start"),
    text(`update ${lastStep}`, PLOT.right, PLOT.bottom + 18, "end"),
  ];
  const names = Object.keys(LINES).filter((name) => points[name].length);
  const lines = names.map((name) => {
    const places = points[name].map(([step, loss]) => [x(step), y(loss)]);
    const dots = places.length <= MOST_DOTS && places.map(([cx, cy]) => svg("circle", { cx, cy, r: 2.5 }));
    return svg("g", { class: name }, svg("polyline", { points: places.join(" ") }), dots);
  });
  const legend = names.map((name) =>
    h("span", { class: name }, `● ${LINES[name]} ${points[name].at(-1)[1].toPrecision(3)}`),
  );
  const chart = svg(
    "svg",
    { viewBox: "0 0 640 220", role: "img", "aria-label": "The loss at each update" },
    rules,
    ends,
    lines,
  );
  return h("figure.curve", {}, chart, h("figcaption.bar", {}, legend));
}

/** Round values from 0 to at least `highest`. */
function roundTicks(highest) {
  const power = 10 ** Math.floor(Math.log10(highest / 4));
  const gap = power * [1, 2, 5, 10].find((factor) => 4 * factor * power >= highest);
  return Array.from({ length: Math.ceil(highest / gap) + 1 }, (_, at) => Number((at * gap).toPrecision(3)));
}
