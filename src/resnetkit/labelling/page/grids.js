// Which photos are shown, and when the page moves on to others.

import { acknowledge, awaitsKey, isOpen, newCard } from "./cards.js";
import { $, PAGE_SIZE, drawPictures } from "./draw.js";
import { advance, clickPhoto, moveTo } from "./outline.js";
import { post } from "./server.js";
import { classNames, draw, hasPages, hold, state, sync, takeSummary } from "./state.js";
import { enqueueChange } from "./tasks.js";

const POLL_MS = 1500;
const FINISHED_GRID_MS = 250; // for which a grid stays, to show its last photo as done

// Shows a grid, and resolves when its pictures have loaded.
export async function setGrid(grid, cursor = 0) {
  state.grid = grid;
  const loaded = drawPictures(grid, clickPhoto);
  moveTo(cursor);
  await loaded;
  if (grid.cards[state.cursor]?.unreadable) advance();
  if (grid.cards.some((card) => card.unreadable)) await sync();
  if (grid.cards.length) hold.giveTimeToLook();
}

// Fetches and shows a new grid, by default of the present view and class.
export async function loadView({ view = state.view, only = state.only } = {}) {
  const { summary, grid } = await post("grid", { view, only: only || null });
  state.view = view;
  state.only = only;
  state.listing = hasPages() ? { id: Math.random(), names: grid.listed } : null;
  takeSummary(summary);
  const cards = grid.cards.map(newCard);
  await setGrid({ kind: grid.kind, cards, listingId: state.listing?.id, start: 0 });
}

export function showView(choice) {
  enqueueChange(() => loadView(choice));
}

export function turnPage(pages) {
  const { grid, listing } = state;
  const start = grid.start + pages * PAGE_SIZE;
  enqueueChange(async () => {
    const names = listing.names.slice(start, start + PAGE_SIZE);
    const { summary, cards } = await post("cards", { names });
    takeSummary(summary);
    await setGrid({ ...grid, cards: cards.map(newCard), start });
  });
}

// Whether the page may replace the grid without being asked to.
function mayMoveOn() {
  const isBusy = state.unfinishedTasks > 0 || $("#naming").open;
  return !isBusy && !state.warning && !state.outage && !hasPages();
}

export function moveOnIfDone() {
  const { cards } = state.grid;
  const isFinished = cards.length > 0 && !cards.some((card) => card.saving || awaitsKey(card));
  if (!isFinished || !mayMoveOn()) return;
  enqueueChange(async () => {
    await new Promise((resolve) => setTimeout(resolve, FINISHED_GRID_MS));
    await loadView();
  });
}

async function poll() {
  if (!state.unfinishedTasks && !document.hidden) {
    try {
      await sync();
    } catch (error) {
      state.outage = error.message;
    }
    if (!state.grid.cards.length && mayMoveOn()) showView(); // it may have photos by now
    moveOnIfDone();
    draw();
  }
  pollLater();
}

export function pollLater() {
  setTimeout(poll, POLL_MS);
}

// Goes on after the user has taken in the warning, and what other tabs have done.
export function dismissWarning() {
  state.warning = null;
  for (const card of state.grid.cards) acknowledge(card);
  const suggestions = state.grid.cards.filter(isOpen).flatMap((card) => card.suggestions);
  const suggestsLostClass = suggestions.some((name) => !classNames().includes(name));
  if (suggestsLostClass) showView();
  moveOnIfDone();
  moveTo(state.cursor);
}
