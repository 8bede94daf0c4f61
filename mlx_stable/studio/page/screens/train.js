// Train: one button, the command that it runs, and each run's progress and verdict.

import { get, latestOnly, post, Refusal } from "../api.js";
import { fill, h, paint } from "../dom.js";
import { curve } from "../parts/curve.js";
import { button, command, count, emptyState, link, menu, table, working } from "../parts/widgets.js";
import { refreshState } from "../store.js";

const options = {}; // As typed, and kept while the person visits another screen.

export function trainScreen() {
  const controls = h("div.stack");
  const summary = h("p");
  const equivalent = h("div");
  const history = h("div");
  const overview = h("div.stack");
  const actions = h("div.bar");
  const chart = h("div.stack");
  const fault = h("p.failure", { role: "alert" });
  const starter = h("button.primary", { type: "submit", disabled: true }, "Start training");
  const printed = h("pre");
  const log = h("details", { hidden: true }, h("summary", {}, "What the command printed"), printed);
  const fetchPlan = latestOnly(() => get("train", options).catch(refused));
  let runs = [];
  let chosen = null;
  let isStarting = false;

  function refused(refusal) {
    if (!(refusal instanceof Refusal) || !refusal.field) throw refusal;
    return { refusal };
  }

  async function load() {
    const reply = await fetchPlan();
    if (!reply) return;
    const { refusal } = reply;
    paint(fault, refusal?.message ?? "", (message) => message);
    starter.disabled = isStarting || !reply.can_start;
    // A refused option must not hide the form that mends it, nor freeze the run beside it.
    const plan = refusal ? await get("train") : reply;
    paint(controls, plan.options, (all) => all.map(control));
    for (const one of controls.querySelectorAll("[name]")) {
      one.setAttribute("aria-invalid", one.name === refusal?.field);
    }
    paint(summary, plan.message, (message) => message);
    paint(equivalent, !refusal && plan.command, (text) => text && command(text));
    runs = plan.runs;
    showRuns();
  }

  function control({ name, title, help, type, choices, placeholder }) {
    function set(value) {
      options[name] = value;
      return load();
    }
    const value = options[name] ?? "";
    const input =
      type === "choice"
        ? menu(title, choices.map((one) => [one.value, one.title]), value, set, { name })
        : h("input", {
          name,
          value,
          placeholder,
          "aria-label": title,
          inputmode: type === "number" ? "decimal" : null,
          oninput: (event) => set(event.target.value),
        });
    return h("label.field", {}, h("span.name", {}, title), input, h("small.quiet", {}, help));
  }

  async function act(path, body) {
    chosen = (await post(path, body)).name;
    await Promise.all([load(), refreshState()]);
  }

  async function onsubmit(event) {
    event.preventDefault();
    isStarting = true;
    starter.disabled = true;
    await act("runs", { options }).finally(() => (isStarting = false));
  }

  function choose(name) {
    chosen = name;
    showRuns();
  }

  function showRuns() {
    const run = runs.find(({ name }) => name === chosen) ?? runs[0];
    const rows = runs.map(({ name, status, photos }) => ({
      name,
      status,
      photos,
      isChosen: name === run.name,
    }));
    paint(history, rows, () =>
      rows.length > 1 && h("section.panel", {}, h("h3", {}, "Runs"), rows.map((row) => runRow(row, choose))),
    );
    if (!run) {
      return paint(overview, null, () =>
        emptyState(
          "No run yet",
          "A run learns from your confirmed answers. It goes on if you close this page or the studio.",
        ),
      );
    }
    paint(overview, { ...run, curve: null, log: null }, runOverview);
    paint(chart, [run.curve, run.steps, run.scores], () => [
      curve(run.curve, run.steps),
      run.scores && table(run.scores),
    ]);
    paint(actions, [run.name, run.can_stop, run.can_resume, run.has_adapter, run.is_live], () => [
      run.can_stop && button("Stop", () => act(`runs/${run.name}/stop`)),
      run.can_resume && button("Resume", () => act(`runs/${run.name}/resume`), { class: "primary" }),
      run.has_adapter && !run.is_live &&
        [link("Review its mistakes", `review/${run.name}`), link("Try a photo", `try/${run.name}`)],
    ]);
    log.hidden = !run.log;
    if (printed.textContent !== run.log) fill(printed, run.log);
  }

  const settings = h(
    "details", { open: Object.values(options).some(Boolean) }, h("summary", {}, "Options"), controls,
  );
  const form = h(
    "form.panel.stack",
    { onsubmit },
    h("h1", {}, "Train an adapter"),
    summary,
    starter,
    fault,
    settings,
    equivalent,
  );
  const element = h(
    "div.page.split",
    {},
    h("div.stack", {}, form, history),
    h("section.panel.stack.run", {}, overview, actions, chart, log),
  );
  return { element, load, poll: load };
}

function runRow({ name, status, photos, isChosen }, choose) {
  const attributes = {
    type: "button",
    "data-key": name,
    "aria-pressed": isChosen,
    onclick: () => choose(name),
  };
  return h(
    "button.row",
    attributes,
    h("span.grow", {}, name),
    h("span.quiet", {}, `${count(photos)} photos`),
    statusOf(status),
  );
}

function statusOf(status) {
  return h("span.status", { "data-status": status }, status);
}

function runOverview(run) {
  const { verdict, message, is_live: isLive } = run;
  const started = new Date(run.started).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  const news = isLive
    ? working(message)
    : h("p", { class: run.status === "failed" ? "failure" : "" }, message);
  return [
    h(
      "div.bar",
      {},
      h("h2", {}, run.name),
      statusOf(run.status),
      h("span.grow"),
      isLive && run.time_left && h("strong", {}, `${run.time_left} left`),
    ),
    h("p.quiet", {}, `${started} · ${count(run.photos)} photos · ${run.path}`),
    isLive && run.steps !== null &&
      h("progress", { max: run.steps, value: run.step, "aria-label": "Updates made" }),
    message !== verdict?.message && news,
    verdict && h("p.verdict", { class: verdict.learned ? "learned" : "" }, verdict.message),
  ];
}
