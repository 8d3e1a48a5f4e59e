// Labelling and skipping. A photo is shown as done only once the server has it on disk.

import { counted } from "./about.js";
import { drawStatus, noteCardsInView } from "./draw.js";
import { advance, moveTo } from "./outline.js";
import { post } from "./server.js";
import { pushUndo, state, takeSummary } from "./state.js";
import { enqueue } from "./tasks.js";

// The status that a label gets in these kinds of grid. Skipped photos show no suggestion and no
// earlier label, so labelling one is as good as a spot check.
const STATUS_BY_GRID = { review: "reviewed", check: "checked", skipped: "checked" };

export function skip(cards) {
  decide(cards, () => ({ label: null, status: "skipped" }));
}

export function acceptSuggestions(cards) {
  const suggested = cards.filter((card) => card.suggestions.length > 0);
  giveLabels(suggested, (card) => card.suggestions[0]);
}

export function labelCards(cards, name) {
  // A class that is still being added may get a tidier name from the server.
  const newClass = state.newClasses.find((added) => added.name === name);
  giveLabels(cards, () => newClass?.name ?? name);
}

function giveLabels(cards, labelOf) {
  const statusByGrid = STATUS_BY_GRID[state.grid.kind];
  decide(cards, (card) => {
    const oldStatus = card.knownMark.status === "skipped" ? null : card.knownMark.status;
    return { label: labelOf(card), status: statusByGrid ?? oldStatus };
  });
}

// Moves the outline on at once, and queues the saving. `markOf` returns a card's new mark. It is
// called when the task's turn comes, so it sees what earlier tasks have done.
function decide(chosenCards, markOf) {
  const cards = chosenCards.filter((card) => !card.unreadable);
  if (!cards.length || state.warning) return;
  const { grid, view, only } = state;
  const position = grid.cards.indexOf(cards[0]);
  let isSaved = false;

  async function save() {
    const gridBefore = { ...grid, cards: grid.cards.map((card) => ({ ...card, saving: 0 })) };
    const changes = cards.map((card) => ({
      name: card.name,
      was: card.knownMark,
      now: markOf(card),
    }));
    const { summary } = await post("decisions", { changes });
    for (const [index, card] of cards.entries()) {
      card.mark = changes[index].now;
      card.knownMark = card.mark;
      card.decided = true;
    }
    const reversed = changes.map(({ name, was, now }) => ({ name, was: now, now: was }));
    pushUndo({ changes: reversed, view, only, grid: gridBefore, position });
    drawStatus(`Saved ${counted(cards.length, "photo")}`);
    isSaved = true;
    takeSummary(summary);
  }

  function cleanUp() {
    for (const card of cards) card.saving--;
    // The outline goes back to the first photo that was not saved.
    if (!isSaved && state.grid === grid) moveTo(Math.min(position, state.cursor));
  }

  noteCardsInView(grid);
  for (const card of cards) card.saving++;
  advance();
  enqueue(save, cleanUp);
}
