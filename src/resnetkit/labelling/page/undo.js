// Undoing this tab's latest step. A step holds the request that reverses it, and is one of:
//   { changes, view, only, grid, position }  a decision, with what was on the screen before it
//   { old, new }                             adding, renaming or removing a class
//   { merge }                                merging two classes

import { namesOf } from "./cards.js";
import { followClassChange } from "./classes.js";
import { drawStatus } from "./draw.js";
import { setGrid } from "./grids.js";
import { moveTo } from "./outline.js";
import { CONFLICT, post } from "./server.js";
import { dropLastUndo, isSame, setClassFilter, state, takeSummary } from "./state.js";

export async function undo() {
  const step = state.undos.at(-1);
  if (!step) return;
  try {
    if (step.changes) await undoDecision(step);
    else if (step.merge) await undoMerge(step);
    else await undoClassChange(step);
  } catch (error) {
    if (error.status === CONFLICT) dropLastUndo(); // another tab has made this step impossible
    throw error;
  }
  dropLastUndo();
  drawStatus("Undone");
}

async function undoDecision({ changes, view, only, grid, position }) {
  const { summary } = await post("decisions", { changes });
  takeSummary(summary);
  state.view = view;
  setClassFilter(only);
  const hasSamePhotos = isSame(namesOf(grid.cards), namesOf(state.grid.cards));
  if (hasSamePhotos && grid.kind === state.grid.kind) {
    state.grid = grid; // the pictures stay
    moveTo(position);
  } else {
    await setGrid(grid, position);
  }
}

async function undoMerge({ merge }) {
  const { summary } = await post("undo-merge", { merge });
  await followClassChange(summary);
}

async function undoClassChange(step) {
  const { summary, name } = await post("classes", { old: step.old, new: step.new });
  await followClassChange(summary, step.old, name);
}
