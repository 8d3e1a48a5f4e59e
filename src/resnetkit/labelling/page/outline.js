// The outline and the selection, which say what photos a key reaches.

import { awaitsKey, changedElsewhere } from "./cards.js";
import { $ } from "./draw.js";
import { draw, hasPages, hold, isEnlarged, state } from "./state.js";

export function moveTo(position, extend = false) {
  state.cursor = Math.max(0, Math.min(position, state.grid.cards.length - 1));
  if (!extend) state.anchor = state.cursor;
  const first = Math.min(state.anchor, state.cursor), count = Math.abs(state.anchor - state.cursor) + 1;
  state.selected = new Set(Array.from({ length: count }, (_, offset) => first + offset));
  draw();
  $("#grid").children[state.cursor]?.scrollIntoView({ block: "nearest" });
}

export const selection = () => state.grid.cards.filter((_, position) => state.selected.has(position));

export function acknowledge(card) {
  if (changedElsewhere(card)) card.knownMark = card.mark;
}

// The user has picked this photo with its present label in view, and may change that.
export function pick(position, extend) {
  moveTo(position, extend);
  if (state.grid.cards.length) acknowledge(state.grid.cards[state.cursor]);
}

export function select(position, event) {
  if (!event.ctrlKey && !event.metaKey) return pick(position, event.shiftKey);
  if (!state.selected.delete(position)) state.selected.add(position);
  acknowledge(state.grid.cards[position]);
  draw();
}

// Moves the outline after a decision. Keys may be typed ahead only for a later photo that is already on the screen.
export function advance() {
  const { cards } = state.grid;
  const later = cards.findIndex((card, position) => position > state.cursor && awaitsKey(card));
  const next = later >= 0 ? later : cards.findIndex(awaitsKey);
  if (later < 0 || !cards[later].wasInView || isEnlarged()) hold.giveTimeToLook();
  moveTo(next >= 0 ? next : state.cursor);
}

// Whether a key or click may decide anything now.
export function mayDecide() {
  if (state.warning) return false;
  const { cards } = state.grid;
  const gridIsGoing = !hasPages() && cards.some((card) => card.saving) && !cards.some(awaitsKey);
  const enlargementIsLoading = isEnlarged() && !$("#large img").complete;
  if (!hold.active && !gridIsGoing && !enlargementIsLoading) return true;
  hold.ignoreKey();
  draw();
  return false;
}
