// The editor's form for fields, with a table for line items. The studio parses what is typed.

import { byKey, fill, h } from "../dom.js";
import { state } from "../store.js";
import { button, menu } from "./widgets.js";

const TRUTHS = [["", "–"], ["true", "Yes"], ["false", "No"]];

export function fieldsForm({ photo, onEdit }) {
  const { fields } = state.setup;
  const answer = { ...blank(fields), ...structuredClone(photo.answer) };

  function block(field) {
    const isDoubtful = photo.doubtful.includes(field.name);
    const name = h("span.name", {}, field.name, isDoubtful && h("span.doubt", {}, "check this"));
    const isTable = field.type === "items";
    const editor = isTable
      ? items(field, answer[field.name], onEdit)
      : control(field, answer, field.name, onEdit);
    return h(
      isTable ? "div.field" : "label.field",
      { class: isDoubtful ? "doubtful" : "", "data-field": field.name },
      name,
      editor,
    );
  }

  function focus() {
    const first = (element.querySelector(".doubtful") ?? element).querySelector("textarea, select, button");
    first?.focus();
    first?.select?.();
  }

  const element = h("div.stack", {}, fields.map(block));
  return { element, answer: () => answer, focus };
}

/** Marks the controls of the field that the studio has refused, and clears any other's mark. */
export function markFault(form, name) {
  for (const field of form.querySelectorAll("[data-field]")) {
    for (const one of field.querySelectorAll("textarea, select")) {
      one.setAttribute("aria-invalid", field.dataset.field === name);
    }
  }
}

function blank(fields) {
  return Object.fromEntries(fields.map(({ name, type }) => [name, type === "items" ? [] : ""]));
}

// A text area, since an <input> would drop the line breaks of an address.
function control({ name, type }, values, title, onEdit) {
  function set(value) {
    values[name] = value;
    onEdit();
  }
  if (type === "boolean") return menu(title, TRUTHS, values[name], set);

  function oninput() {
    set(box.value);
    sizer.dataset.text = box.value;
  }
  const value = values[name] ?? "";
  const box = h("textarea", {
    value,
    rows: 1,
    class: type,
    spellcheck: "false",
    "aria-label": title,
    "data-key": title,
    oninput,
  });
  const sizer = h("div.sizer", { class: type, "data-text": value }, box);
  return sizer;
}

function items({ name, columns }, rows, onEdit) {
  const body = h("tbody");
  const titleOf = (at, column) => `${name} ${at + 1} ${column.name}`;
  const adder = button("+ Add a row", add, {
    class: "plain",
    "data-key": `Add to ${name}`,
    "aria-label": `Add a row to ${name}`,
  });

  function line(row, at) {
    const remover = button("×", () => remove(at), {
      class: "plain",
      "aria-label": `Remove ${name} ${at + 1}`,
      title: "Remove this row",
    });
    const cells = columns.map((column) => h("td", {}, control(column, row, titleOf(at, column), onEdit)));
    return h("tr", {}, cells, h("td.tool", {}, remover));
  }

  function add() {
    rows.push(blank(columns));
    fill(body, rows.map(line));
    byKey(body, titleOf(rows.length - 1, columns[0])).focus();
  }

  function remove(at) {
    rows.splice(at, 1);
    fill(body, rows.map(line));
    adder.focus();
    onEdit();
  }

  fill(body, rows.map(line));
  const head = h(
    "tr",
    {},
    columns.map((column) => h("th", { scope: "col", class: column.type }, column.name)),
    h("td.tool"),
  );
  return h("div", {}, h("table.items", {}, h("thead", {}, head), body), adder);
}
