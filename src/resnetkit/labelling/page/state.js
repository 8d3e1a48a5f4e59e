// What the page knows, and how the server's answers update it.

import { $, drawChoiceOfClass, drawClasses, drawGrid, drawProblem, drawSummary } from "./draw.js";
import { Hold } from "./hold.js";
import { post } from "./server.js";

export const state = {
  summary: null, view: "next", only: "", grid: { cards: [] }, cursor: 0, anchor: 0, selected: new Set(),
  listing: null,  // in a view that has pages, the order that its photos had when it was opened
  newClasses: [],  // those that are being added. Their keys work already.
  undos: [], warning: null, outage: null,
  waiting: 0, started: 0, warnings: 0,  // counts: of unfinished tasks, and of all tasks and warnings so far
};
export const hold = new Hold(draw);

const savedClassNames = () => state.summary.classes.map(({ name }) => name);
export const classNames = () => [...new Set([...savedClassNames(), ...state.newClasses.map(({ name }) => name)])];
export const hasPages = () => state.view === "labelled" || state.view === "skipped";
export const isEnlarged = () => !$("#large").hidden;

export function draw() {
  drawProblem(state);
  if (!state.summary) return;
  drawGrid(state);
  $("[data-action=undo]").disabled = !state.undos.length;
  document.body.classList.toggle("held", hold.active);
  document.body.ariaBusy = state.waiting > 0 || hold.active;
}

export function setSummary(summary) {
  const before = state.summary, namesBefore = before ? savedClassNames() : [];
  state.summary = summary;
  drawSummary(summary);
  if (JSON.stringify(before?.classes) !== JSON.stringify(summary.classes)) {
    drawClasses(summary);
  }
  if (!before || JSON.stringify(namesBefore) !== JSON.stringify(savedClassNames())) {
    if (!classNames().includes(state.only)) state.only = "";
    drawChoiceOfClass(summary, state.only);
  }
}

// Takes the summary in the answer to a request that itself renamed and removed no class.
export function takeSummary(summary) {
  const namesBefore = state.summary ? savedClassNames() : [];
  setSummary(summary);
  if (namesBefore.some((name, position) => summary.classes[position]?.name !== name)) {
    warn("The classes were changed elsewhere, so their keys may have changed.");
  }
}

// Takes up what other tabs have done, and how far the features are.
export async function sync() {
  const { grid } = state, before = state.started;
  const { summary, marks } = await post("summary", { names: grid.cards.map((card) => card.name) });
  if (state.started !== before) return;  // the answer may be older than what this tab has done since
  takeSummary(summary);
  marks.forEach((mark, position) => { grid.cards[position].mark = mark; });
  state.outage = null;
  draw();
}

export function warn(message) {
  state.warnings++;
  state.warning ??= message;
  $("#saved").textContent = "";
  draw();
}

// The steps that Z undoes outlast a reload.
const MOST_UNDOS = 100;
const undoKey = () => `undo-2 ${state.summary.table}`;  // the number is the format of the steps

export function remember(steps) {
  state.undos = steps.slice(-MOST_UNDOS);
  sessionStorage.setItem(undoKey(), JSON.stringify(state.undos));
}

export function recallUndos() {
  state.undos = JSON.parse(sessionStorage.getItem(undoKey()) ?? "[]");
}
