// Every element is made here. A string becomes a text node and is never parsed, so users' text stays text.

const PROPERTIES = new Set(["value", "checked", "selected"]);
const painted = new WeakMap();

/** Makes an element: `h("p.quiet", { title }, "text", child)`. Null, undefined and false are left out. */
export function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.append(...present(children));
  setAttributes(element, attributes);
  element.classList.add(...classes);
  return element;
}

export function svg(tag, attributes = {}, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  element.append(...present(children));
  setAttributes(element, attributes);
  return element;
}

export function fill(element, ...children) {
  element.replaceChildren(...present(children));
}

/** Refills an element only when `data` has changed, so that polling disturbs no selection or open menu. */
export function paint(element, data, build) {
  const signature = JSON.stringify(data);
  if (painted.get(element) === signature) return;
  painted.set(element, signature);
  keepingFocus(element, () => fill(element, build(data)));
}

/** Gives the focus back to the control with the same `data-key`, after `rebuild` has replaced it. */
export function keepingFocus(element, rebuild) {
  const key = element.contains(document.activeElement) && document.activeElement.dataset.key;
  rebuild();
  if (key) byKey(element, key)?.focus({ preventScroll: true });
}

export function byKey(element, key) {
  return element.querySelector(`[data-key="${CSS.escape(key)}"]`);
}

function present(children) {
  return children.flat(Infinity).filter((child) => child !== null && child !== undefined && child !== false);
}

function setAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value === null || value === undefined) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (PROPERTIES.has(name)) element[name] = value;
    else if (name.startsWith("aria-")) element.setAttribute(name, value);
    else if (value !== false) element.setAttribute(name, value === true ? "" : value);
  }
}
