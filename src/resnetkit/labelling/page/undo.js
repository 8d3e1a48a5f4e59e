// Undoing this tab's latest step.

import { changeClass, followClassChange } from "./classes.js";
import { $, drawChoiceOfClass } from "./draw.js";
import { setGrid } from "./grids.js";
import { moveTo } from "./outline.js";
import { post } from "./server.js";
import { classNames, remember, state, takeSummary } from "./state.js";

async function undoStep(step) {
  if (step.merge) return followClassChange((await post("undo-merge", { merge: step.merge })).summary);
  if (!step.changes) return changeClass(step.old, step.new, true);
  takeSummary((await post("decisions", { changes: step.changes })).summary);
  const names = (grid) => JSON.stringify(grid.cards.map((card) => card.name));
  const isSameGrid = step.grid.kind === state.grid.kind && names(step.grid) === names(state.grid);
  Object.assign(state, { view: step.view, only: classNames().includes(step.only) ? step.only : "" });
  drawChoiceOfClass(state.summary, state.only);
  if (!isSameGrid) return setGrid(step.grid, step.position);
  state.grid = step.grid;
  moveTo(step.position);
}

export async function undo() {
  const step = state.undos.at(-1);
  if (!step) return;
  try {
    await undoStep(step);
  } catch (error) {
    if (error.status === 409) remember(state.undos.slice(0, -1));  // another tab has made this step impossible
    throw error;
  }
  remember(state.undos.slice(0, -1));
  $("#saved").textContent = "Undone";
}
