// The queue of tasks that talk to the server. They run one at a time, in the order of the keys.

import { CONFLICT } from "./server.js";
import { draw, hold, state, sync, warn } from "./state.js";

let queue = Promise.resolve();
export const taskEvents = new EventTarget(); // sends "end" after each task

// Queues `task`, which is dropped if a warning comes before its turn. `cleanUp` runs in any case.
export function enqueue(task, cleanUp = () => {}) {
  const { warningsSoFar } = state;

  async function run() {
    state.tasksSoFar++;
    try {
      if (state.warningsSoFar === warningsSoFar) await task();
    } catch (error) {
      warn(error.message);
      if (error.status === CONFLICT) await sync().catch(() => {}); // shows what the other tab did
    }
    state.unfinishedTasks--;
    cleanUp();
    taskEvents.dispatchEvent(new Event("end"));
    draw();
  }

  state.unfinishedTasks++;
  queue = queue.finally(run);
  draw();
}

// Queues a task that changes the photos, the outline or the classes' keys. Keys are held meanwhile.
export function enqueueChange(task) {
  hold.beginChange();
  enqueue(task, () => hold.endChange());
}
