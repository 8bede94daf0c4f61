// The top of every screen: the steps, what the model is doing, and any warnings.

import { post } from "../api.js";
import { h, paint } from "../dom.js";
import { setState, state } from "../store.js";
import { button } from "./widgets.js";

const connection = h("div");
const failure = h("div");
const pause = h("div");
const notes = h("div");
const steps = document.querySelector("nav");
document.querySelector("#banners").append(connection, failure, pause, notes);

export function showHeader(step) {
  const { activity, data } = state;
  const hasFailed = activity.state === "failed";
  const isPaused = activity.state === "paused";
  document.title = `${data} · Studio`;
  steps.hidden = !state.setup;
  for (const link of steps.children) {
    link.setAttribute("aria-current", link.hash === `#${step}` ? "page" : "false");
    link.classList.toggle("live", link.hash === "#train" && state.training !== null);
  }
  paint(document.querySelector("#data"), data, () => h("span", { title: data }, data));
  paint(document.querySelector("#activity"), activity, () =>
    !hasFailed && !isPaused && activityLine(activity),
  );
  paint(failure, hasFailed && activity.message, (message) =>
    message && banner(message, button("Try again", retry)),
  );
  paint(pause, isPaused && activity.message, (message) => message && h("p.banner", {}, message));
  paint(notes, state.notes, noteList);
}

/** `message` says why the studio cannot be reached, and is null while it can. */
export function showConnection(message) {
  paint(connection, message, () => message && banner(message));
}

export async function retry() {
  setState(await post("retry"));
}

function activityLine({ state: doing, message, done, total }) {
  const isBusy = doing === "loading" || doing === "working";
  const sign = total
    ? h("progress", { max: total, value: done ?? 0, "aria-label": message })
    : h("span.spinner");
  return [isBusy && sign, h("span.line", { title: message }, message)];
}

function banner(message, action) {
  return h("div.banner.failure", { role: "alert" }, h("span.grow", {}, message), action);
}

function noteList(texts) {
  const title = texts.length === 1 ? "A note on your data" : `${texts.length} notes on your data`;
  return texts.length > 0 && h(
    "details.banner", {}, h("summary", {}, title), texts.map((text) => h("p", {}, text)),
  );
}
