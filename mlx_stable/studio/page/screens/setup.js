// The first step on an unlabelled folder: what to learn. Later it edits the classes or fields.

import { get, post, Refusal } from "../api.js";
import { fill, h } from "../dom.js";
import { button, count, link, menu } from "../parts/widgets.js";
import { setState, state } from "../store.js";

const SAMPLES = 8;
const LISTS = {
  classes: {
    title: "Classes",
    noun: "Class",
    examples: ["glass", "paper"],
    help: "One on each line. The first ten get the keys 1 to 0, and you can add more later.",
  },
  fields: {
    title: "Fields",
    noun: "Field",
    examples: ["shop", "total"],
    help: "One on each line. You can add more later.",
  },
};

// `was` is the saved name, so that a changed name is a renaming and keeps its answers.
const entryOf = ({ name = "", type = "text", columns = [] }) => ({
  name,
  was: name,
  type,
  columns: columns.map(entryOf),
});
const fieldOf = ({ name, type, columns }) => ({
  name,
  type,
  ...(type === "items" && { columns: columns.map(fieldOf) }),
});

export function setupScreen() {
  const { setup } = state;
  const entries = {
    classes: (setup?.classes ?? []).map(entryOf),
    fields: (setup?.fields ?? []).map(entryOf),
  };
  const samples = h("div.samples");
  const details = h("div.stack");
  const fault = h("p.failure", { role: "alert" });
  const prompt = h("textarea", { value: setup?.prompt ?? "", rows: 2 });
  let chosen = state.kinds.find(({ kind }) => kind === setup?.kind) ?? state.kinds[0];

  function choice(kind) {
    function onchange() {
      chosen = kind;
      showDetails();
    }
    const radio = h("input", {
      type: "radio",
      name: "kind",
      value: kind.kind,
      checked: kind === chosen,
      disabled: !state.can_change_kind && kind !== chosen,
      onchange,
    });
    return h("label.kind", {}, radio, h("strong", {}, kind.title), h("span.quiet", {}, kind.description));
  }

  function showDetails() {
    const list = LISTS[chosen.needs];
    const types = chosen.needs === "fields" ? state.field_types : null;
    prompt.placeholder = chosen.kind === setup?.kind && !setup.prompt ? setup.question : "";
    const question = h(
      "label.field",
      {},
      h("span.name", {}, list ? "Question for the model (optional)" : "Question for the model"),
      prompt,
    );
    const names = list && [
      h("div", {}, h("h2", {}, list.title), h("p.quiet", {}, list.help)),
      nameList(entries[chosen.needs], list, types),
    ];
    fill(details, names, question);
    fill(fault);
  }

  async function onsubmit(event) {
    event.preventDefault();
    const listed = entries[chosen.needs] ?? [];
    const renamed = Object.fromEntries(
      listed.filter(({ name, was }) => was && name.trim() && name !== was).map(({ name, was }) => [
        was,
        name,
      ]),
    );
    const names = {
      classes: { classes: listed.map(({ name }) => name) },
      fields: { fields: listed.map(fieldOf) },
    }[chosen.needs];
    try {
      const fresh = await post(
        "setup", { kind: chosen.kind, prompt: prompt.value, renamed, ...names }, "PUT",
      );
      location.hash = "label";
      setState(fresh);
    } catch (refusal) {
      if (!(refusal instanceof Refusal)) throw refusal;
      fill(fault, refusal.message);
    }
  }

  async function load() {
    showDetails();
    element.querySelector("input:checked").focus();
    const { photos } = await get("photos", { show: "all", size: SAMPLES });
    fill(
      samples,
      photos.map(({ thumbnail, name }) =>
        h("img", { src: thumbnail, alt: name, onerror: (event) => event.target.remove() }),
      ),
    );
  }

  const intro =
    `${state.data} holds ${count(state.counts.photos)} photos. ` +
    `It is never changed: your answers go into ${state.answers_path}.`;
  const element = h(
    "form.page.narrow",
    { onsubmit },
    h("div", {}, h("h1", {}, "What should the model learn?"), h("p.quiet", {}, intro)),
    samples,
    h("div.kinds", { role: "radiogroup", "aria-label": "What to learn" }, state.kinds.map(choice)),
    !state.can_change_kind && h(
      "p.quiet",
      {},
      "There are answers already. For another kind, start the studio with another --output-path.",
    ),
    details,
    fault,
    h(
      "div.bar",
      {},
      h("button.primary", { type: "submit" }, setup ? "Save" : "Start labelling"),
      setup && link("Cancel", "label"),
    ),
  );
  return { element, load };
}

/** Edits `entries` in place. Enter goes to the next line, and on an empty line it submits the form. */
function nameList(entries, { noun, examples }, types) {
  const rows = h("div.stack.tight");

  function draw(focusAt) {
    while (entries.length < examples.length) entries.push(entryOf({}));
    fill(rows, entries.map(row));
    rows.children[focusAt]?.querySelector("input").focus();
  }

  function add() {
    entries.push(entryOf({}));
    draw(entries.length - 1);
  }

  function row(entry, at) {
    const title = `${noun} ${at + 1}`;
    const columns = h("div.nested");

    function onkeydown(event) {
      if (event.key !== "Enter" || event.isComposing || !entry.name.trim()) return;
      event.preventDefault();
      return entries[at + 1] ? draw(at + 1) : add();
    }
    function setType(type) {
      entry.type = type;
      const list = { noun: `${title} column`, examples: ["item", "price"] };
      fill(
        columns,
        type === "items" && nameList(entry.columns, list, types.filter((one) => one.type !== "items")),
      );
    }
    function raise() {
      entries.splice(at - 1, 0, ...entries.splice(at, 1));
      draw(at - 1);
    }
    function remove() {
      entries.splice(at, 1);
      draw(Math.max(at - 1, 0));
    }

    setType(entry.type);
    const placeholder = examples[at] && `For example, ${examples[at]}`;
    const line = h(
      "div.bar",
      {},
      h("input.grow", {
        value: entry.name,
        placeholder,
        "aria-label": title,
        oninput: (event) => (entry.name = event.target.value),
        onkeydown,
      }),
      types && menu(`Type of ${title}`, types.map((one) => [one.type, one.title]), entry.type, setType),
      button("↑", raise, {
        class: "plain",
        "aria-label": `Move ${title} up`,
        title: "Move up",
        disabled: at === 0,
      }),
      button("×", remove, { class: "plain", "aria-label": `Remove ${title}`, title: "Remove" }),
    );
    return h("div", {}, line, columns);
  }

  draw();
  return h(
    "div", {}, rows, button(`+ Add a ${noun.split(" ").at(-1).toLowerCase()}`, add, { class: "plain" }),
  );
}
