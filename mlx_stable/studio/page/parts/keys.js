// Names a key press, leaving alone those that belong to the control with the focus.

export function isTyping(element) {
  return element.matches("textarea, select, input:not([type=checkbox], [type=radio], [type=file])");
}

/** Gives a name such as "1", "s", "Enter" or "undo", or null for a press that is not ours. */
export function keyOf(event) {
  const { target, shiftKey } = event;
  const isCommand = event.metaKey || event.ctrlKey;
  if (event.isComposing || !event.key) return null;
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  if (key === "Escape") return key;
  if (key === "Enter") {
    const isOwn = shiftKey || (!isCommand && target.matches("button, a, summary, select"));
    return isOwn ? null : key;
  }
  if (isTyping(target)) return ["PageUp", "PageDown"].includes(key) ? key : null;
  if (key === "z" && !event.altKey) return shiftKey ? "redo" : "undo";
  if (isCommand || event.altKey) return null;
  if (key === " ") return target.matches("button, summary, input") ? null : "Space";
  if (event.repeat && !key.startsWith("Arrow")) return null; // A held key must not label a whole page.
  if (key === "/" || key === "?") return key;
  // Digits go by their place, since a French keyboard needs Shift for them.
  return /^Digit(\d)$/.exec(event.code)?.[1] ?? key;
}
