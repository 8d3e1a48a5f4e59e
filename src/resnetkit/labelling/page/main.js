// What the keys and buttons do.
//
// A key must reach only the photo that the user meant, so:
// - it is bound to its photos when it is pressed, and only this tab's user moves the outline;
// - it is ignored while the user cannot yet have seen the outlined photo (see hold.js);
// - once a key has failed, those typed after it are dropped, and none works until the warning is
//   dismissed (see tasks.js).

import { awaitsKey, isOpen } from "./cards.js";
import { addClass, removeClass, renameClass } from "./classes.js";
import { acceptSuggestions, labelCards, skip } from "./decisions.js";
import { $, CLASS_KEYS, noteCardsInView } from "./draw.js";
import { dismissWarning, loadView, moveOnIfDone, pollLater, showView, turnPage } from "./grids.js";
import { askName } from "./naming.js";
import { admitKey, moveTo, pick, selectedCards } from "./outline.js";
import { classNames, draw, hold, isEnlarged, loadUndos, state, warn } from "./state.js";
import { enqueueChange, taskEvents } from "./tasks.js";
import { undo } from "./undo.js";

// The actions, by the names that their buttons have in `data-action`.
const actions = {
  accept() {
    if (admitKey()) acceptSuggestions(selectedCards().filter(awaitsKey));
  },

  acceptAll() {
    if (!admitKey()) return;
    if (isEnlarged()) {
      warn("A accepts a whole grid, so it needs the grid in view.");
      return;
    }
    noteCardsInView(state.grid);
    acceptSuggestions(state.grid.cards.filter((card) => isOpen(card) && card.wasInView));
  },

  name() {
    const cards = selectedCards();
    if (!cards.length) return;
    if (!admitKey()) {
      // The letters of the name are about to be typed, and must not be taken for keys.
      warn("N came before the photo could be seen.");
      return;
    }
    const photos = cards.length > 1 ? `these ${cards.length} photos` : "this photo";
    askName(`The class of ${photos}`, { classes: classNames() }, (name) => {
      if (state.warning) return;
      if (!classNames().includes(name)) addClass(name, { undoable: false });
      labelCards(cards, name);
    });
  },

  skip() {
    if (admitKey()) skip(selectedCards());
  },

  undo() {
    // After an ignored key, Z may be meant for that key, and must not undo the one before.
    if (hold.ignoring) hold.ignoreKey();
    else if (!state.warning) enqueueChange(undo);
  },

  enlarge() {
    $("#large").hidden = isEnlarged();
    draw();
  },
};

function labelSelection(name) {
  if (admitKey()) labelCards(selectedCards(), name);
}

function selectAll() {
  moveTo(0);
  moveTo(Infinity, true);
}

function escape() {
  if (!state.warning) $("#large").hidden = true;
  dismissWarning();
}

// Keys

const PLAIN_KEYS = {
  enter: actions.accept,
  a: actions.acceptAll,
  n: actions.name,
  "/": actions.name,
  s: actions.skip,
  z: actions.undo,
  " ": actions.enlarge,
};
const CONTROL_KEYS = { z: actions.undo, a: selectAll };

function pressClassKey(key) {
  const name = classNames()[CLASS_KEYS.indexOf(key)];
  if (name) {
    labelSelection(name);
  } else if (state.grid.cards.length) {
    // Without a warning, the keys that follow would each be one photo out.
    warn(`No class has the key ${key.toUpperCase()}.`);
  }
}

// Returns by how many photos an arrow key moves the outline, or undefined for another key.
function arrowStep(key) {
  const columns = getComputedStyle($("#grid")).gridTemplateColumns.split(" ").length;
  const steps = { arrowleft: -1, arrowright: 1, arrowup: -columns, arrowdown: columns };
  return steps[key];
}

// Returns the function that a key calls, or nothing if the key is the browser's.
function actionOf(event) {
  const key = event.key.toLowerCase();
  if (event.altKey) return undefined;
  if (event.ctrlKey || event.metaKey) return CONTROL_KEYS[key];
  if (key === "escape") return escape;
  const step = arrowStep(key);
  if (step) return () => pick(state.cursor + step, event.shiftKey);
  const action = CLASS_KEYS.includes(key) ? () => pressClassKey(key) : PLAIN_KEYS[key];
  if (action && event.repeat) return () => {}; // a key that is held down decides once
  return action;
}

// The box that adds classes keeps the focus, or the letters of a second name would decide photos.
// But a class's digit that comes straight after a name leaves the box and labels, unless that name
// itself started with a digit.
let digitLeavesBox = false;

function leavesBox(event) {
  const isClassDigit =
    /^\d$/.test(event.key) && CLASS_KEYS.indexOf(event.key) < classNames().length;
  const leaves = digitLeavesBox && isClassDigit;
  if (event.key !== "Enter" && event.key !== "Shift") digitLeavesBox = false;
  return leaves;
}

function submitNewClass(event) {
  event.preventDefault();
  const input = $("#add input");
  const name = input.value.trim();
  input.value = "";
  if (name) {
    addClass(name, { undoable: true });
    digitLeavesBox = !/^\d/.test(name);
  } else {
    input.blur();
  }
}

document.addEventListener("keydown", (event) => {
  if (!state.summary || $("#naming").open) return;
  if (event.key === "Escape" || (event.target.matches("#add input") && leavesBox(event))) {
    document.activeElement.blur();
  }
  const focused = document.activeElement;
  if (focused.matches("#add input, select")) return;
  if (focused.matches("button") && (event.key === " " || event.key === "Enter")) {
    if (event.repeat) event.preventDefault(); // the browser presses the button, but only once
    return;
  }
  const action = actionOf(event);
  if (action) {
    event.preventDefault();
    action();
  }
});

// The pointer

// A clicked button does not take the focus, so that Enter and Space go on working on the photos.
document.addEventListener("mousedown", (event) => {
  digitLeavesBox = false;
  if (event.target.closest("button, figure")) {
    event.preventDefault();
    document.activeElement.blur();
  }
});

// The second click of a double click would reach the next photo, page or class.
function ignoreSecondClick(event) {
  const button = event.target.closest("button:not([data-action=undo])");
  if (button && event.detail > 1) event.stopPropagation();
}

document.addEventListener("click", ignoreSecondClick, { capture: true });
document.addEventListener("scroll", () => noteCardsInView(state.grid), { capture: true });

const CLASS_COMMANDS = { label: labelSelection, rename: renameClass, remove: removeClass };

for (const button of document.querySelectorAll("[data-action]")) {
  button.onclick = actions[button.dataset.action];
}
for (const tab of document.querySelectorAll("[data-view]")) {
  tab.onclick = () => showView({ view: tab.dataset.view });
}
$("#classes").onclick = (event) => {
  const button = event.target.closest("button");
  if (button) CLASS_COMMANDS[button.dataset.command](button.dataset.name);
};
$("#add").onsubmit = submitNewClass;
$("#problem button").onclick = dismissWarning;
$("#earlier").onclick = () => turnPage(-1);
$("#later").onclick = () => turnPage(1);
$("#only").onchange = (event) => {
  event.target.blur();
  showView({ only: event.target.value });
};
$("#large").onclick = actions.enlarge;
$("#grid").ondblclick = (event) => {
  if (event.target.closest("figure")) actions.enlarge();
};

// Starting and leaving

addEventListener("beforeunload", (event) => {
  if (state.grid.cards.some((card) => card.saving)) event.preventDefault();
});
taskEvents.addEventListener("end", moveOnIfDone);
enqueueChange(async () => {
  await loadView();
  loadUndos();
});
pollLater();
