// What the keys and buttons do. A photo is shown as done only after the server has answered that it is on disk.

import { $, CLASS_KEYS, counted, drawChoiceOfClass, drawClasses, drawGrid, drawProblem, drawSummary, isDone } from "./draw.js";
import { askName } from "./naming.js";

const POLL_MS = 1500, PAUSE_MS = 250, MOST_UNDOS = 100;
const NO_ANSWER = "The server does not answer, so nothing more can be saved. Start `resnet label` again, and this page will go on.";

const state = { summary: null, view: "next", only: "", grid: { cards: [] }, cursor: 0, selected: new Set() };
let undos = [];
let queue = Promise.resolve(), waiting = 0, started = 0;  // tasks run one at a time, in the order of the keys
let moving = 0;  // tasks that will change the photos or the cursor. Until they have, a key decides nothing.
let offline = false;  // until a poll succeeds again

async function post(route, body) {
  const options = { method: "POST", headers: { "Content-Type": "application/json" } };
  const response = await fetch(route, { ...options, body: JSON.stringify({ table: state.summary?.table, ...body }) })
    .catch(() => { throw Object.assign(new Error(NO_ANSWER), { offline: true }); });
  const answer = await response.json().catch(() => ({ detail: `The server failed (${response.status}). See its terminal.` }));
  if (response.status === 410) location.reload();  // the server now has another table
  if (!response.ok) throw Object.assign(new Error(answer.detail), { status: response.status });
  return answer;
}

function report(error) {
  offline = Boolean(error.offline);
  drawProblem(error.message);
}

function enqueue(task) {
  waiting++;
  document.body.ariaBusy = true;
  queue = queue.then(() => { started++; return task(); }).catch(report).finally(() => {
    waiting--;
    draw();
    if (!waiting) setTimeout(moveOnIfDone, PAUSE_MS);
  });
}

function draw() {
  if (!state.summary) return;
  drawGrid(state, select);
  $("[data-action=undo]").disabled = !undos.length;
  document.body.ariaBusy = waiting > 0;
}

function setSummary(summary) {
  const before = state.summary;
  state.summary = summary;
  drawSummary(summary);
  if (JSON.stringify(before?.classes) !== JSON.stringify(summary.classes)) {
    drawClasses(summary, { choose: label, rename, remove: (name) => enqueue(() => changeClass(name, null)) });
  }
  if (JSON.stringify(before?.classes.map((one) => one.name)) !== JSON.stringify(classNames())) {
    if (!classNames().includes(state.only)) state.only = "";
    drawChoiceOfClass(summary, state.only);
  }
}

const classNames = () => state.summary.classes.map((one) => one.name);
const isOpen = (card) => !card.saving && !isDone(card);
const isListing = () => state.view === "labelled" || state.view === "skipped";

// Grids

async function load(changes, start) {
  const { view, only } = { ...state, ...changes };
  const { summary, grid } = await post("grid", { view, only: only || null, start });
  for (const card of grid.cards) card.shownWith = card.mark;
  Object.assign(state, { view, only, grid });
  setSummary(summary);
  moveTo(0);
}

function enqueueMove(task) {
  moving++;
  enqueue(() => task().finally(() => moving--));
}

const show = (changes = {}, start = 0) => enqueueMove(() => load(changes, start));

function moveOnIfDone() {
  const { cards } = state.grid;
  if (!waiting && !isListing() && cards.length && cards.every(isDone) && !offline) show();
}

// Takes up what other tabs have done, and how far the features are.
async function sync() {
  const { grid } = state, before = started;
  const { summary, marks } = await post("summary", { names: grid.cards.map((card) => card.name) });
  if (started !== before) return;  // the answer may be older than what this tab has done since
  setSummary(summary);
  marks.forEach((mark, position) => { grid.cards[position].mark = mark; });
  if (offline) report({ message: null });
  draw();
}

async function poll() {
  if (!waiting && !document.hidden) {
    await sync().catch((error) => report({ message: error.message, offline: true }));
    const { cards } = state.grid, gone = (label) => !classNames().includes(label);
    const outdated = cards.some((card) => isOpen(card) && card.suggestions.some(gone));
    if (!waiting && !offline && (outdated || (!cards.length && !isListing()))) show();
    else moveOnIfDone();
  }
  setTimeout(poll, POLL_MS);
}

// The cursor and the selection

function moveTo(position, extend = false) {
  state.cursor = Math.max(0, Math.min(position, state.grid.cards.length - 1));
  if (!extend) state.anchor = state.cursor;
  const first = Math.min(state.anchor, state.cursor), count = Math.abs(state.anchor - state.cursor) + 1;
  state.selected = new Set(Array.from({ length: count }, (_, offset) => first + offset));
  draw();
  $("#grid").children[state.cursor]?.scrollIntoView({ block: "nearest" });
}

function select(position, event) {
  if (!event.ctrlKey && !event.metaKey) return moveTo(position, event.shiftKey);
  if (!state.selected.delete(position)) state.selected.add(position);
  draw();
}

const selection = () => state.grid.cards.filter((_, position) => state.selected.has(position));

// Decisions

function remember(steps) {
  undos = steps.slice(-MOST_UNDOS);
  sessionStorage.setItem(state.summary.table, JSON.stringify(undos));
}

// `markOf` gives each card's new mark. It may ask the server first, to add a class.
function decide(cards, markOf) {
  if (moving || !cards.length) return;
  const { grid, view } = state;
  for (const card of cards) card.saving = (card.saving ?? 0) + 1;
  const open = grid.cards.flatMap((card, position) => (isOpen(card) ? [position] : []));
  moveTo(open.find((position) => position > state.cursor) ?? open[0] ?? state.cursor);
  enqueue(async () => {
    const before = { ...grid, cards: grid.cards.map((card) => ({ ...card, saving: 0 })) };
    const position = grid.cards.indexOf(cards[0]);
    try {
      const marks = await Promise.all(cards.map(markOf));
      const changes = cards.map((card, at) => ({ name: card.name, was: card.mark, now: marks[at] }));
      setSummary((await post("decisions", { changes })).summary);
      cards.forEach((card, at) => Object.assign(card, { mark: marks[at], decided: true }));
      const reversed = changes.map(({ name, was, now }) => ({ name, was: now, now: was }));
      remember([...undos, { changes: reversed, view, grid: before, position }]);
      saved(`Saved ${counted(cards.length, "photo")}`);
    } catch (error) {
      if (state.grid === grid) moveTo(position);
      if (error.status === 409) await sync();
      throw error;
    } finally {
      for (const card of cards) card.saving--;
    }
  });
}

function saved(message) {
  $("#saved").textContent = message;
  report({ message: null });
}

function labelled(name) {
  const reviewing = state.grid.kind === "review";
  return (card) => ({ label: name ?? card.suggestions[0], status: reviewing || card.mark.status === "reviewed" ? "reviewed" : null });
}

function label(name) {
  decide(selection(), labelled(name));
}

function labelWithNewClass(name) {
  let added;
  const markOf = labelled(name);
  decide(selection(), async (card) => {
    added ??= post("classes", { old: null, new: name });
    return { ...markOf(card), label: (await added).name };
  });
}

async function changeClass(old, name, undoable = true) {
  const answer = await post("classes", { old, new: name });
  setSummary(answer.summary);
  if (undoable) remember([...undos, { old: answer.name, new: old }]);
  saved(!old ? "Added a class" : name ? "Renamed a class" : "Removed a class");
  if (!old) return;
  const renamed = (label) => (label === old ? answer.name : label);
  for (const card of state.grid.cards) {
    card.suggestions = card.suggestions.map(renamed).filter(Boolean);
    card.label = renamed(card.label);
  }
  const open = state.grid.cards.filter(isOpen);
  await sync();
  for (const card of open) card.shownWith = card.mark;  // a new name for its class does not make a photo done
}

function rename(old) {
  askName(`A new name for “${old}”`, { start: old }, (name) => name !== old && enqueue(() => changeClass(old, name)));
}

async function undo() {
  const last = undos.at(-1);
  if (!last) return;
  try {
    if (last.changes) {
      setSummary((await post("decisions", { changes: last.changes })).summary);
      Object.assign(state, { view: last.view, grid: last.grid });
      moveTo(last.position);
    } else {
      await changeClass(last.old, last.new, false);
    }
  } catch (error) {
    const overtaken = error.status === 409 || (error.status === 400 && !last.changes);
    if (overtaken) remember(undos.slice(0, -1));  // another tab has made this step impossible
    throw error;
  }
  remember(undos.slice(0, -1));
  saved("Undone");
}

const suggested = (cards) => cards.filter((card) => card.suggestions.length && isOpen(card));
const actions = {
  accept: () => decide(suggested(selection()), labelled()),
  acceptAll: () => decide(suggested(state.grid.cards), labelled()),
  name() {
    if (moving || !selection().length) return;
    const question = `The class of ${selection().length > 1 ? `these ${selection().length} photos` : "this photo"}`;
    askName(question, { known: classNames() }, (name) => (classNames().includes(name) ? label : labelWithNewClass)(name));
  },
  skip() {
    const keepsLabel = state.grid.kind === "review";
    decide(selection(), (card) => ({ label: keepsLabel ? card.shownWith.label : null, status: "skipped" }));
  },
  undo: () => enqueueMove(undo),
  enlarge() {
    $("#large").hidden = !$("#large").hidden;
    draw();
  },
};

// Keys and buttons

const KEYS = { enter: "accept", a: "acceptAll", n: "name", "/": "name", s: "skip", z: "undo", " ": "enlarge" };

function actionOf(event) {
  const key = event.key.toLowerCase();
  const columns = getComputedStyle($("#grid")).gridTemplateColumns.split(" ").length;
  const step = { arrowleft: -1, arrowright: 1, arrowup: -columns, arrowdown: columns }[key];
  if (event.altKey) return null;
  if (event.ctrlKey || event.metaKey) {
    return { z: actions.undo, a: () => { moveTo(0); moveTo(Infinity, true); } }[key];
  }
  if (step) return () => moveTo(state.cursor + step, event.shiftKey);
  if (key === "escape") return () => { $("#large").hidden = true; moveTo(state.cursor); };
  const name = classNames()[CLASS_KEYS.indexOf(key)], action = name ? () => label(name) : actions[KEYS[key]];
  return action && event.repeat ? () => {} : action;  // a key that is held down decides once
}

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") document.activeElement.blur();
  const pressesButton = event.target.matches("button") && [" ", "Enter"].includes(event.key);
  if (!state.summary || $("#naming").open || pressesButton || event.target.matches("#add input, select")) return;
  const action = actionOf(event);
  if (action) {
    event.preventDefault();
    action();
  }
});

// A button that is clicked does not take the focus, so that Enter and Space go on working on the photos.
document.addEventListener("mousedown", (event) => {
  if (event.target.closest("button, figure")) {
    event.preventDefault();
    document.activeElement.blur();
  }
});

for (const button of document.querySelectorAll("[data-action]")) button.onclick = actions[button.dataset.action];
for (const tab of document.querySelectorAll("[data-view]")) tab.onclick = () => show({ view: tab.dataset.view });
$("#earlier").onclick = () => show({}, state.grid.earlier);
$("#later").onclick = () => show({}, state.grid.start + state.grid.cards.filter((card) => !isDone(card)).length);
$("#only").onchange = (event) => { event.target.blur(); show({ only: event.target.value }); };
$("#large").onclick = actions.enlarge;
$("#grid").ondblclick = (event) => event.target.closest("figure") && actions.enlarge();
$("#add").onsubmit = (event) => {
  event.preventDefault();
  const input = event.target.elements.name, name = input.value;
  input.value = "";
  if (name.trim()) enqueue(() => changeClass(null, name));
  else input.blur();
};
addEventListener("beforeunload", (event) => state.grid.cards.some((card) => card.saving) && event.preventDefault());

enqueueMove(async () => {
  await load({}, 0);
  undos = JSON.parse(sessionStorage.getItem(state.summary.table) ?? "[]");
});
setTimeout(poll, POLL_MS);
