// The photos on screen, and the saving of their answers. A change shows at once, and is sent in its turn.

import { get, post } from "./api.js";
import { setState } from "./store.js";

const known = new Map(); // One object for each photo, which the grid and the editor share.
const holds = new Map(); // How many unsaved changes each photo has.
const STATUS_AFTER = { confirm: "confirmed", skip: "skipped" };
let queue = Promise.resolve();

export const changes = new EventTarget();

addEventListener("beforeunload", (event) => {
  if (holds.size) event.preventDefault();
});

/** Takes in photos from a reply. One with an unsaved change keeps its revision, so a clash is noticed. */
export function adopt(photos) {
  const adopted = photos.map((fresh) => {
    const photo = known.get(fresh.id) ?? fresh;
    if (!holds.has(photo.id) && fresh.revision >= photo.revision) Object.assign(photo, fresh);
    known.set(photo.id, photo);
    return photo;
  });
  announce();
  return adopted;
}

export async function refresh(photos) {
  if (photos.length) adopt((await get("photos", { ids: photos.map((photo) => photo.id).join(",") })).photos);
}

/** Keeps suggestions from replacing a photo's answer, until the returned function is called. */
export function hold({ id }) {
  holds.set(id, (holds.get(id) ?? 0) + 1);
  return () => (holds.get(id) > 1 ? holds.set(id, holds.get(id) - 1) : holds.delete(id));
}

export function save(action, photo, answer = photo.answer) {
  const before = { answer: photo.answer, status: photo.status };
  photo.answer = structuredClone(answer);
  photo.status = STATUS_AFTER[action] ?? photo.status;
  announce();
  return send(action, [photo], () => Object.assign(photo, before));
}

/** Confirms the answers that are on screen at this moment, whatever is suggested afterwards. */
export function accept(photos) {
  return send("accept", photos, () => {});
}

/** `direction` is "undo" or "redo". */
export function travel(direction) {
  return inTurn(async () => {
    const reply = await post(direction);
    setState(reply.state);
    return { ...reply, photos: adopt(reply.photos) };
  });
}

function send(action, photos, revert) {
  const answers = photos.map((photo) => photo.answer);
  const releases = photos.map(hold);
  return inTurn(async () => {
    const rows = photos.map(({ id, revision }, index) => ({ id, revision, answer: answers[index] }));
    let current = [];
    try {
      const reply = await post("answers", { action, photos: rows });
      current = reply.photos;
      for (const { id, revision } of current) known.get(id).revision = revision;
      setState(reply.state);
      return reply;
    } catch (refusal) {
      current = refusal.photos ?? [];
      revert();
      throw refusal;
    } finally {
      for (const release of releases) release();
      adopt(current);
    }
  });
}

// The queue's catch marks `result` as handled, so the caller gets a new promise, whose failure is reported.
async function inTurn(task) {
  const result = queue.then(task);
  queue = result.catch(() => {});
  return await result;
}

function announce() {
  changes.dispatchEvent(new Event("change"));
}
