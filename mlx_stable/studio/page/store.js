// The studio's state as it was last heard. The page keeps nothing that is not on the studio's disk.

import { get } from "./api.js";

export const state = {};
const listeners = [];
let updates = 0;

export function onState(listener) {
  listeners.push(listener);
}

export function setState(fresh) {
  updates += 1;
  Object.assign(state, fresh);
  for (const listener of listeners) listener();
}

export async function refreshState() {
  const before = updates;
  const fresh = await get("state");
  if (updates === before) setState(fresh); // Otherwise a save has brought a newer state meanwhile.
}
