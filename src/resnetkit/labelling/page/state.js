// What the page knows, and how the server's answers update it.

import { namesOf } from "./cards.js";
import {
  $,
  drawClasses,
  drawClassFilter,
  drawGrid,
  drawProblem,
  drawStatus,
  drawSummary,
} from "./draw.js";
import { Hold } from "./hold.js";
import { post } from "./server.js";

const MAX_UNDOS = 100;

export const state = {
  summary: null, // the server's latest
  view: "next",
  only: "", // the class that the view is limited to, if any
  grid: { cards: [] }, // with its `kind`, and in a view that has pages its `listingId` and `start`
  listing: null, // in a view that has pages: an `id`, and the `names` in their order at its opening
  cursor: 0, // the outline's position in the grid
  anchor: 0, // where a selection with Shift began
  selected: new Set(), // positions
  newClasses: [], // those that are being added. Their keys work already.
  undos: [], // see undo.js
  warning: null, // a message that stops all keys until it is dismissed
  outage: null, // a message for as long as the server does not answer
  unfinishedTasks: 0,
  tasksSoFar: 0,
  warningsSoFar: 0,
};
export const hold = new Hold(draw);

function savedClassNames() {
  return state.summary ? namesOf(state.summary.classes) : [];
}

// Returns the classes in the order of their keys.
export function classNames() {
  return [...new Set([...savedClassNames(), ...namesOf(state.newClasses)])];
}

export function hasPages() {
  return state.view === "labelled" || state.view === "skipped";
}

export function isEnlarged() {
  return !$("#large").hidden;
}

export function isSame(first, second) {
  return JSON.stringify(first) === JSON.stringify(second);
}

export function draw() {
  drawProblem(state);
  if (!state.summary) return;
  drawGrid(state);
  document.body.classList.toggle("held", hold.active);
  document.body.ariaBusy = state.unfinishedTasks > 0 || hold.active;
}

// Limits the view to the class `name`, or to none if there is no such class any more.
export function setClassFilter(name) {
  state.only = classNames().includes(name) ? name : "";
  drawClassFilter(state.summary, state.only);
}

// Shows a summary. The lists of classes are drawn only if they have changed, as one may be in use.
export function setSummary(summary) {
  const previous = state.summary;
  const previousNames = savedClassNames();
  state.summary = summary;
  drawSummary(summary);
  if (!isSame(previous?.classes, summary.classes)) drawClasses(summary);
  if (!previous || !isSame(previousNames, savedClassNames())) setClassFilter(state.only);
}

// Shows the summary in the answer to a request that renamed and removed no class. So if a class
// has lost its key, that was done elsewhere, and the user is warned.
export function takeSummary(summary) {
  const previousNames = savedClassNames();
  setSummary(summary);
  if (!isSame(previousNames, savedClassNames().slice(0, previousNames.length))) {
    warn("The classes were changed elsewhere, so their keys may have changed.");
  }
}

// Takes up what other tabs have done, and how far the features are.
export async function sync() {
  const { grid, tasksSoFar } = state;
  const { summary, marks } = await post("summary", { names: namesOf(grid.cards) });
  // The answer may be older than what this tab has done since it asked.
  if (state.tasksSoFar !== tasksSoFar) return;
  takeSummary(summary);
  for (const [position, mark] of marks.entries()) grid.cards[position].mark = mark;
  state.outage = null;
  draw();
}

export function warn(message) {
  state.warningsSoFar++;
  state.warning ??= message;
  drawStatus("");
  draw();
}

// The steps that Z undoes are kept in the tab's storage, so that they outlast a reload.

function undoStorageKey() {
  return `undo-2 ${state.summary.table}`; // the number is the format of the steps
}

function storeUndos(steps) {
  state.undos = steps.slice(-MAX_UNDOS);
  sessionStorage.setItem(undoStorageKey(), JSON.stringify(state.undos));
}

export function pushUndo(step) {
  storeUndos([...state.undos, step]);
}

export function dropLastUndo() {
  storeUndos(state.undos.slice(0, -1));
}

export function loadUndos() {
  state.undos = JSON.parse(sessionStorage.getItem(undoStorageKey()) ?? "[]");
}
