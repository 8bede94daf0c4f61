// A photo that fits its space, in a frame of its own shape so that boxes can be placed by fractions.

import { fill, h } from "../dom.js";
import { hue } from "./classes.js";

export function picture(address, name) {
  const layer = h("div.layer");
  const image = h("img", { src: address, alt: name, draggable: "false", onload, onerror });
  const frame = h("div.frame", {}, image, layer);
  const element = h("div.picture", {}, frame);

  function onload() {
    frame.style.setProperty("--ratio", image.naturalWidth / image.naturalHeight);
    frame.classList.add("loaded");
  }

  function onerror() {
    fill(element, h("p.quiet", {}, "This photo cannot be shown."));
  }

  return { element, layer };
}

export function boxOutline(box, attributes = {}) {
  const outline = h("div.box", { class: hue(box.label), ...attributes }, h("span.name", {}, box.label));
  place(outline, box);
  return outline;
}

export function place(outline, { left, top, right, bottom }) {
  const area = (right - left) * (bottom - top);
  Object.assign(outline.style, {
    left: `${100 * left}%`,
    top: `${100 * top}%`,
    width: `${100 * (right - left)}%`,
    height: `${100 * (bottom - top)}%`,
    zIndex: Math.round(1000 * (1 - area)), // A small box lies above a large one, so both can be reached.
  });
}
