// What the keys and buttons do.
//
// A key must reach only the photo that the user meant, so:
// - it is bound to its photos when it is pressed, and only this tab's user moves the outline;
// - it is ignored while the user cannot yet have seen the outlined photo (see hold.js);
// - once a key has failed, those typed after it are dropped, and none works until the warning is dismissed.

import { awaitsKey, isOpen } from "./cards.js";
import { addClass, remove, rename } from "./classes.js";
import { accept, decide, label, labelCards } from "./decisions.js";
import { $, CLASS_KEYS, noteCardsInView } from "./draw.js";
import { goOn, loadView, moveOnIfDone, pollLater, show, turnPage } from "./grids.js";
import { askName } from "./naming.js";
import { mayDecide, moveTo, pick, selection } from "./outline.js";
import { classNames, draw, hold, isEnlarged, recallUndos, state, warn } from "./state.js";
import { enqueueChange, taskEvents } from "./tasks.js";
import { undo } from "./undo.js";

const actions = {
  accept() {
    if (mayDecide()) accept(selection().filter(awaitsKey));
  },
  acceptAll() {
    if (!mayDecide()) return;
    if (isEnlarged()) return warn("A accepts a whole grid, so it needs the grid in view.");
    noteCardsInView(state.grid);
    accept(state.grid.cards.filter((card) => isOpen(card) && card.wasInView));
  },
  name() {
    const cards = selection();
    if (!cards.length) return;
    // The letters of the name are about to be typed, and must not be taken for keys.
    if (!mayDecide()) return warn("N came before the photo could be seen.");
    const question = `The class of ${cards.length > 1 ? `these ${cards.length} photos` : "this photo"}`;
    askName(question, { known: classNames() }, (name) => {
      if (state.warning) return;
      if (!classNames().includes(name)) addClass(name, false);
      labelCards(cards, name);
    });
  },
  skip() {
    if (mayDecide()) decide(selection(), () => ({ label: null, status: "skipped" }));
  },
  undo() {
    if (hold.ignoring) hold.ignoreKey();  // it may be meant for the key that was ignored
    else if (!state.warning) enqueueChange(undo);
  },
  enlarge() {
    $("#large").hidden = isEnlarged();
    draw();
  },
};

const KEYS = { enter: "accept", a: "acceptAll", n: "name", "/": "name", s: "skip", z: "undo", " ": "enlarge" };

function pressClassKey(key) {
  const name = classNames()[CLASS_KEYS.indexOf(key)];
  if (name) label(name);
  else if (state.grid.cards.length) warn(`No class has the key ${key.toUpperCase()}.`);  // the next key would be a photo out
}

function escape() {
  if (!state.warning) $("#large").hidden = true;
  goOn();
}

function actionOf(event) {
  const key = event.key.toLowerCase();
  const columns = getComputedStyle($("#grid")).gridTemplateColumns.split(" ").length;
  const step = { arrowleft: -1, arrowright: 1, arrowup: -columns, arrowdown: columns }[key];
  if (event.altKey) return null;
  if (event.ctrlKey || event.metaKey) {
    return { z: actions.undo, a: () => { moveTo(0); moveTo(Infinity, true); } }[key];
  }
  if (step) return () => pick(state.cursor + step, event.shiftKey);
  if (key === "escape") return escape;
  const action = CLASS_KEYS.includes(key) ? () => pressClassKey(key) : actions[KEYS[key]];
  return action && event.repeat ? () => {} : action;  // a key that is held down decides once
}

// The box that adds classes keeps the focus, or the letters of a second name would decide photos. A class's digit
// that comes straight after leaves the box and labels, unless the names themselves start with digits.
let digitLeavesBox = false;

function leavesBox(event) {
  const leaves = digitLeavesBox && /^\d$/.test(event.key) && CLASS_KEYS.indexOf(event.key) < classNames().length;
  if (event.key !== "Enter" && event.key !== "Shift") digitLeavesBox = false;
  return leaves;
}

document.addEventListener("keydown", (event) => {
  if (!state.summary || $("#naming").open) return;
  if (event.key === "Escape" || (event.target.matches("#add input") && leavesBox(event))) document.activeElement.blur();
  const focused = document.activeElement;
  const pressesButton = focused.matches("button") && [" ", "Enter"].includes(event.key);
  if (pressesButton && event.repeat) event.preventDefault();
  if (pressesButton || focused.matches("#add input, select")) return;
  const action = actionOf(event);
  if (action) {
    event.preventDefault();
    action();
  }
});

// A button that is clicked does not take the focus, so that Enter and Space go on working on the photos.
document.addEventListener("mousedown", (event) => {
  digitLeavesBox = false;
  if (event.target.closest("button, figure")) {
    event.preventDefault();
    document.activeElement.blur();
  }
});

// The second click of a double click would reach the next photo, page or class.
document.addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("button:not([data-action=undo])")) event.stopPropagation();
}, { capture: true });
document.addEventListener("scroll", () => noteCardsInView(state.grid), { capture: true });

for (const button of document.querySelectorAll("[data-action]")) button.onclick = actions[button.dataset.action];
for (const tab of document.querySelectorAll("[data-view]")) tab.onclick = () => show({ view: tab.dataset.view });
$("#classes").onclick = (event) => {
  const { command, name } = event.target.closest("button")?.dataset ?? {};
  ({ label, rename, remove })[command]?.(name);
};
$("#problem button").onclick = goOn;
$("#earlier").onclick = () => turnPage(-1);
$("#later").onclick = () => turnPage(1);
$("#only").onchange = (event) => { event.target.blur(); show({ only: event.target.value }); };
$("#large").onclick = actions.enlarge;
$("#grid").ondblclick = (event) => event.target.closest("figure") && actions.enlarge();
$("#add").onsubmit = (event) => {
  event.preventDefault();
  const input = event.target.elements.name, name = input.value.trim();
  input.value = "";
  if (!name) return input.blur();
  addClass(name, true);
  digitLeavesBox = !/^\d/.test(name);
};
addEventListener("beforeunload", (event) => state.grid.cards.some((card) => card.saving) && event.preventDefault());

taskEvents.addEventListener("end", moveOnIfDone);
enqueueChange(async () => {
  await loadView({});
  recallUndos();
});
pollLater();
