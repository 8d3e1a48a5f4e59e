// Labelling and skipping. A photo is shown as done only after the server has answered that it is on disk.

import { counted } from "./about.js";
import { $, noteCardsInView } from "./draw.js";
import { advance, mayDecide, moveTo, selection } from "./outline.js";
import { post } from "./server.js";
import { remember, state, takeSummary } from "./state.js";
import { enqueue } from "./tasks.js";

// Saves a decision about these cards. `markOf` gives each one's new mark, and is called when the task's turn comes.
export function decide(chosen, markOf) {
  const cards = chosen.filter((card) => !card.unreadable);
  if (!cards.length || state.warning) return;
  const { grid, view, only } = state, position = grid.cards.indexOf(cards[0]);
  let isSaved = false;
  noteCardsInView(grid);
  for (const card of cards) card.saving++;
  advance();
  enqueue(async () => {
    const before = { ...grid, cards: grid.cards.map((card) => ({ ...card, saving: 0 })) };
    const changes = cards.map((card) => ({ name: card.name, was: card.knownMark, now: markOf(card) }));
    const { summary } = await post("decisions", { changes });
    cards.forEach((card, at) => Object.assign(card, { mark: changes[at].now, knownMark: changes[at].now, decided: true }));
    const reversed = changes.map(({ name, was, now }) => ({ name, was: now, now: was }));
    remember([...state.undos, { changes: reversed, view, only, grid: before, position }]);
    $("#saved").textContent = `Saved ${counted(cards.length, "photo")}`;
    isSaved = true;
    takeSummary(summary);
  }, () => {
    for (const card of cards) card.saving--;
    if (!isSaved && state.grid === grid) moveTo(Math.min(position, state.cursor));  // back to the first that failed
  });
}

// The function that gives a card its label. `nameOf` gives the class for a card.
function labelling(nameOf) {
  const status = { review: "reviewed", check: "checked", skipped: "checked" }[state.grid.kind];
  return (card) => ({ label: nameOf(card), status: status ?? (card.knownMark.status === "skipped" ? null : card.knownMark.status) });
}

export function labelCards(cards, name) {
  const newClass = state.newClasses.find((added) => added.name === name);  // the server may tidy its name
  decide(cards, labelling(() => newClass?.name ?? name));
}

export function label(name) {
  if (mayDecide()) labelCards(selection(), name);
}

export function accept(cards) {
  decide(cards.filter((card) => card.suggestions.length), labelling((card) => card.suggestions[0]));
}
