// The editor's form for boxes, which are drawn, moved, resized and removed with the pointer or the keys.

import { fill, h } from "../dom.js";
import { state } from "../store.js";
import { classList, classOfKey, tag } from "./classes.js";
import { boxOutline, place } from "./picture.js";
import { button } from "./widgets.js";

const CORNERS = [["left", "top"], ["right", "top"], ["left", "bottom"], ["right", "bottom"]];
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const KEY_STEP = 0.01;
const LEAST_DRAG_PIXELS = 4;
let lastLabel = null; // The next box gets the class of the last one, on the next photo too.

const clamp = (value, least = 0, most = 1) => Math.min(Math.max(value, least), most);

function moved({ left, top, right, bottom }, across, down) {
  const x = clamp(across, -left, 1 - right);
  const y = clamp(down, -top, 1 - bottom);
  return { left: left + x, top: top + y, right: right + x, bottom: bottom + y };
}

function stretched({ left, top, right, bottom }, across, down) {
  return { right: clamp(right + across, left + KEY_STEP), bottom: clamp(bottom + down, top + KEY_STEP) };
}

function between(a, b) {
  return {
    left: Math.min(a.x, b.x),
    top: Math.min(a.y, b.y),
    right: Math.max(a.x, b.x),
    bottom: Math.max(a.y, b.y),
  };
}

export function boxesForm({ photo, layer, onEdit }) {
  const boxes = structuredClone(photo.answer ?? []);
  const rows = h("div.class-list");
  const classes = classList({ chosen: () => [chosen?.label ?? nextLabel()], onChoose: setLabel });
  const outlines = new Map();
  let chosen = null;

  function nextLabel() {
    const names = state.setup.classes.map((one) => one.name);
    return names.includes(lastLabel) ? lastLabel : names[0];
  }

  function draw() {
    outlines.clear();
    for (const [at, box] of boxes.entries()) {
      const outline = boxOutline(box, {
        tabindex: 0,
        role: "group",
        "aria-label": `Box ${at + 1}: ${box.label}`,
        onfocus: () => choose(box),
      });
      outline.append(...CORNERS.map((sides) => h("span.handle", { class: sides.join(" ") })));
      outlines.set(box, outline);
    }
    fill(layer, [...outlines.values()]);
    fill(
      rows,
      boxes.length
        ? boxes.map(row)
        : h(
          "p.quiet",
          {},
          "Drag on the photo to draw a box. If it shows none of the classes, confirm it as it is.",
        ),
    );
  }

  function row(box, at) {
    const chooser = h(
      "button.row.grow",
      { type: "button", onclick: () => focus(box) },
      h("span.quiet", {}, at + 1),
      tag(box.label),
    );
    return h(
      "div.bar",
      {},
      chooser,
      button("×", () => remove(box), { class: "plain", "aria-label": `Remove box ${at + 1}` }),
    );
  }

  function choose(box) {
    chosen = box;
    for (const [one, outline] of outlines) outline.classList.toggle("chosen", one === box);
    classes.render();
  }

  function focus(box = null) {
    choose(box);
    (outlines.get(box) ?? layer).focus({ preventScroll: true });
  }

  function commit(box) {
    draw();
    focus(box);
    onEdit();
  }

  function add(sides = { left: 0.35, top: 0.35, right: 0.65, bottom: 0.65 }) {
    boxes.push({ label: nextLabel(), ...sides });
    return boxes.at(-1);
  }

  function remove(box) {
    boxes.splice(boxes.indexOf(box), 1);
    commit(null);
  }

  function setLabel(name) {
    lastLabel = name;
    return chosen ? commit(Object.assign(chosen, { label: name })) : focus();
  }

  function pointOf(event) {
    const { left, top, width, height } = layer.getBoundingClientRect();
    return { x: clamp((event.clientX - left) / width), y: clamp((event.clientY - top) / height) };
  }

  /** How a drag that starts with `press` turns the pointer's place into the sides of `box`. */
  function shaper(press, box) {
    const start = pointOf(press);
    if (!box) return (point) => between(start, point);
    const before = { ...box };
    const grip = press.target.classList;
    if (!grip.contains("handle")) return (point) => moved(before, point.x - start.x, point.y - start.y);
    const anchor = {
      x: grip.contains("left") ? box.right : box.left,
      y: grip.contains("top") ? box.bottom : box.top,
    };
    return (point) => between(anchor, point);
  }

  function onPress(press) {
    if (press.button !== 0) return;
    press.preventDefault();
    let box = press.shiftKey ? null : boxes.find((one) => outlines.get(one).contains(press.target));
    let hasMoved = false;
    const shape = shaper(press, box);
    focus(box);
    layer.setPointerCapture(press.pointerId);
    layer.onpointermove = (event) => {
      const distance = Math.hypot(event.clientX - press.clientX, event.clientY - press.clientY);
      hasMoved ||= distance >= LEAST_DRAG_PIXELS;
      if (!hasMoved) return;
      const sides = shape(pointOf(event));
      if (sides.left === sides.right || sides.top === sides.bottom) return;
      if (!box) commit((box = add(sides)));
      place(outlines.get(box), Object.assign(box, sides));
      onEdit();
    };
    layer.onlostpointercapture = () => (layer.onpointermove = null);
  }

  function onKey(key, event) {
    if (key === "n") return commit(add());
    if (key === "/") return classes.find();
    if (classOfKey(key) !== undefined) return setLabel(classOfKey(key));
    if (!chosen) return false;
    if (key === "Delete" || key === "Backspace") return remove(chosen);
    if (!ARROWS[key]) return false;
    const reshape = event.shiftKey ? stretched : moved;
    return commit(Object.assign(chosen, reshape(chosen, ...ARROWS[key].map((sign) => sign * KEY_STEP))));
  }

  layer.tabIndex = -1;
  layer.onpointerdown = onPress;
  draw();
  const heading = h(
    "div.bar",
    {},
    h("h3.grow", {}, "Boxes"),
    button("Add a box", () => commit(add()), { class: "plain", hint: "N" }),
  );
  const element = h("div.stack", {}, h("h3", {}, "Class"), classes.element, heading, rows);
  return { element, answer: () => boxes, focus, onKey, render: classes.render };
}
