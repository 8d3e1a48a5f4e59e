// Adding, renaming, merging and removing classes.

import { changedElsewhere, isOpen } from "./cards.js";
import { $ } from "./draw.js";
import { askName } from "./naming.js";
import { post } from "./server.js";
import { hold, remember, setSummary, state, takeSummary } from "./state.js";
import { enqueue, enqueueChange } from "./tasks.js";

// Adds a class, whose key works at once. Added from the N dialog, it is part of that decision and no step to undo.
export function addClass(name, isStep) {
  const newClass = { name };
  state.newClasses.push(newClass);
  enqueue(async () => {
    const answer = await post("classes", { old: null, new: name });
    newClass.name = answer.name;
    takeSummary(answer.summary);
    $("#saved").textContent = "Added a class";
    if (isStep) remember([...state.undos, { old: answer.name, new: null }]);
  }, () => { state.newClasses = state.newClasses.filter((added) => added !== newClass); });
}

// Renames the class `old`, merges it into another, or with no `name` removes it.
export async function changeClass(old, name, isUndo = false) {
  const answer = await post("classes", { old, new: name, may_merge: !isUndo });
  if (!isUndo) remember([...state.undos, answer.merge ? { merge: answer.merge } : { old: answer.name, new: old }]);
  $("#saved").textContent = answer.merge ? "Merged two classes" : name ? "Renamed a class" : "Removed a class";
  await followClassChange(answer.summary, old, answer.name);
  if (!isUndo) hold.giveTimeToLook();  // the keys may have moved up
}

// Brings the cards up to date with this tab's own change of the classes, which makes no photo done.
export async function followClassChange(summary, old, name) {
  setSummary(summary);
  const { cards } = state.grid, open = cards.filter(isOpen), known = cards.filter((card) => !changedElsewhere(card));
  const { cards: current } = await post("cards", { names: cards.map((card) => card.name) });
  cards.forEach((card, position) => {
    const suggestions = card.suggestions.map((suggestion) => (suggestion === old ? name : suggestion));
    card.suggestions = [...new Set(suggestions.filter(Boolean))];
    Object.assign(card, { mark: current[position].mark, label: current[position].label });
  });
  for (const card of open) card.shownWith = card.mark;
  for (const card of known) card.knownMark = card.mark;
}

export function remove(name) {
  enqueueChange(() => changeClass(name, null));
}

export function rename(old) {
  const question = `A new name for “${old}”. The name of another class merges the two.`;
  askName(question, { start: old }, (name) => name !== old && enqueueChange(() => changeClass(old, name)));
}
