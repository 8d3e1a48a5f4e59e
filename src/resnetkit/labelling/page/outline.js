// The outline and the selection, which say what photos a key reaches.

import { acknowledge, awaitsKey } from "./cards.js";
import { $ } from "./draw.js";
import { draw, hasPages, hold, isEnlarged, state } from "./state.js";

// Moves the outline. To `extend` selects all the photos from the anchor to there.
export function moveTo(position, extend = false) {
  state.cursor = Math.max(0, Math.min(position, state.grid.cards.length - 1));
  if (!extend) state.anchor = state.cursor;
  const first = Math.min(state.anchor, state.cursor);
  const last = Math.max(state.anchor, state.cursor);
  state.selected = new Set();
  for (let selected = first; selected <= last; selected++) state.selected.add(selected);
  draw();
  $("#grid").children[state.cursor]?.scrollIntoView({ block: "nearest" });
}

export function selectedCards() {
  return state.grid.cards.filter((_, position) => state.selected.has(position));
}

// Moves the outline for the user, who then has that photo's present label in view.
export function pick(position, extend) {
  moveTo(position, extend);
  if (state.grid.cards.length) acknowledge(state.grid.cards[state.cursor]);
}

export function clickPhoto(position, event) {
  if (!event.ctrlKey && !event.metaKey) {
    pick(position, event.shiftKey);
    return;
  }
  if (state.selected.has(position)) state.selected.delete(position);
  else state.selected.add(position);
  acknowledge(state.grid.cards[position]);
  draw();
}

// Moves the outline on after a decision: to a later photo that awaits a key, or else an earlier.
export function advance() {
  const { cards } = state.grid;
  let next = cards.findIndex((card, position) => position > state.cursor && awaitsKey(card));
  const mayTypeAhead = next >= 0 && cards[next].wasInView && !isEnlarged();
  if (!mayTypeAhead) hold.giveTimeToLook();
  if (next < 0) next = cards.findIndex(awaitsKey);
  if (next < 0) next = state.cursor;
  moveTo(next);
}

// Returns whether a key or a click may decide anything now. One that comes too early is noted.
export function admitKey() {
  if (state.warning) return false;
  const { cards } = state.grid;
  const gridIsGoing = !hasPages() && cards.some((card) => card.saving) && !cards.some(awaitsKey);
  const enlargementIsLoading = isEnlarged() && !$("#large img").complete;
  if (hold.active || gridIsGoing || enlargementIsLoading) {
    hold.ignoreKey();
    draw();
    return false;
  }
  return true;
}
