// Which photos are shown, and when the page moves on to others.

import { awaitsKey, isOpen } from "./cards.js";
import { $, PAGE, drawPictures } from "./draw.js";
import { acknowledge, advance, moveTo, select } from "./outline.js";
import { post } from "./server.js";
import { classNames, draw, hasPages, hold, state, sync, takeSummary } from "./state.js";
import { enqueueChange } from "./tasks.js";

const POLL_MS = 1500, PAUSE_MS = 250;

export async function setGrid(grid, cursor = 0) {
  state.grid = grid;
  const loaded = drawPictures(grid, select);
  moveTo(cursor);
  await loaded;
  if (grid.cards[state.cursor]?.unreadable) advance();
  if (grid.cards.some((card) => card.unreadable)) await sync();
  if (grid.cards.length) hold.giveTimeToLook();
}

const asNewCards = (cards) => cards.map((card) => ({ ...card, shownWith: card.mark, knownMark: card.mark, saving: 0 }));

export async function loadView(changes) {
  const { view, only } = { ...state, ...changes };
  const { summary, grid } = await post("grid", { view, only: only || null });
  Object.assign(state, { view, only });
  state.listing = hasPages() ? { id: Math.random(), names: grid.listed } : null;
  takeSummary(summary);
  await setGrid({ kind: grid.kind, cards: asNewCards(grid.cards), listingId: state.listing?.id, start: 0 });
}

export const show = (changes = {}) => enqueueChange(() => loadView(changes));

export function turnPage(pages) {
  const { grid, listing } = state, start = grid.start + pages * PAGE;
  enqueueChange(async () => {
    const { summary, cards } = await post("cards", { names: listing.names.slice(start, start + PAGE) });
    takeSummary(summary);
    await setGrid({ ...grid, cards: asNewCards(cards), start });
  });
}

const isIdle = () => !state.waiting && !state.warning && !state.outage && !$("#naming").open;

function isFinished({ cards }) {
  return cards.length > 0 && !cards.some((card) => card.saving || awaitsKey(card));
}

export function moveOnIfDone() {
  if (!isIdle() || hasPages() || !isFinished(state.grid)) return;
  enqueueChange(async () => {
    await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));  // to show the last photo as done
    await loadView({});
  });
}

async function poll() {
  if (!state.waiting && !document.hidden) {
    await sync().catch((error) => { state.outage = error.message; });
    if (isIdle() && !state.grid.cards.length && !hasPages()) show();
    moveOnIfDone();
    draw();
  }
  pollLater();
}

export const pollLater = () => setTimeout(poll, POLL_MS);

// The user has taken in the warning, and what other tabs have done.
export function goOn() {
  state.warning = null;
  for (const card of state.grid.cards) acknowledge(card);
  const suggestsLostClass = (card) => isOpen(card) && card.suggestions.some((name) => !classNames().includes(name));
  if (state.grid.cards.some(suggestsLostClass)) show();
  moveOnIfDone();
  moveTo(state.cursor);
}
