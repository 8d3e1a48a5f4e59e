// Adding, renaming, merging and removing classes.

import { changedElsewhere, isOpen, namesOf } from "./cards.js";
import { drawStatus } from "./draw.js";
import { askName } from "./naming.js";
import { post } from "./server.js";
import { hold, pushUndo, setSummary, state, takeSummary } from "./state.js";
import { enqueue, enqueueChange } from "./tasks.js";

// Adds a class, whose key works at once. If it is part of a decision, it is not `undoable` alone.
export function addClass(name, { undoable }) {
  const newClass = { name };

  async function save() {
    const answer = await post("classes", { old: null, new: name });
    newClass.name = answer.name;
    takeSummary(answer.summary);
    drawStatus("Added a class");
    if (undoable) pushUndo({ old: answer.name, new: null });
  }

  function cleanUp() {
    state.newClasses = state.newClasses.filter((added) => added !== newClass);
  }

  state.newClasses.push(newClass);
  enqueue(save, cleanUp);
}

export function removeClass(name) {
  enqueueChange(() => changeClass(name, null));
}

export function renameClass(oldName) {
  const question = `A new name for “${oldName}”. The name of another class merges the two.`;
  askName(question, { start: oldName }, (newName) => {
    if (newName !== oldName) enqueueChange(() => changeClass(oldName, newName));
  });
}

// Renames a class, merges it into another, or with no `newName` removes it.
async function changeClass(oldName, newName) {
  const answer = await post("classes", { old: oldName, new: newName, may_merge: true });
  if (answer.merge) {
    pushUndo({ merge: answer.merge });
    drawStatus("Merged two classes");
  } else {
    pushUndo({ old: answer.name, new: oldName });
    drawStatus(newName ? "Renamed a class" : "Removed a class");
  }
  await followClassChange(answer.summary, oldName, answer.name);
  hold.giveTimeToLook(); // the keys may have moved up
}

// Brings the cards up to date with this tab's own change of the classes. Their labels may be new,
// but that neither makes a photo done nor counts as a change from elsewhere.
export async function followClassChange(summary, oldName, newName) {
  setSummary(summary);
  const { cards } = state.grid;
  const openCards = cards.filter(isOpen);
  const knownCards = cards.filter((card) => !changedElsewhere(card));
  const answer = await post("cards", { names: namesOf(cards) });
  for (const [position, card] of cards.entries()) {
    const renamed = card.suggestions.map((name) => (name === oldName ? newName : name));
    card.suggestions = [...new Set(renamed.filter((name) => name !== null))];
    card.mark = answer.cards[position].mark;
    card.label = answer.cards[position].label;
  }
  for (const card of openCards) card.shownWith = card.mark;
  for (const card of knownCards) card.knownMark = card.mark;
}
