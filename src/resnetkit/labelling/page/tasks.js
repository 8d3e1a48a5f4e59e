// Tasks, which run one at a time in the order of the keys.

import { draw, hold, state, sync, warn } from "./state.js";

let queue = Promise.resolve();
export const taskEvents = new EventTarget();  // sends "end" after each task

// `task` is dropped if a warning comes before its turn. `cleanUp` runs in any case.
export function enqueue(task, cleanUp = () => {}) {
  const warningsBefore = state.warnings;
  state.waiting++;
  queue = queue.then(() => {
    state.started++;
    return state.warnings === warningsBefore && task();
  }).catch(fail).finally(() => {
    state.waiting--;
    cleanUp();
    taskEvents.dispatchEvent(new Event("end"));
    draw();
  });
  draw();
}

// For a task that changes the photos, the outline or the classes' keys.
export function enqueueChange(task) {
  hold.beginChange();
  enqueue(task, () => hold.endChange());
}

async function fail(error) {
  warn(error.message);
  if (error.status === 409) await sync().catch(() => {});  // to show what the other tab did
}
