// A card is a photo in the grid. The server gives its `name`, `mark`, `label` and `suggestions`.
// The page adds:
//   shownWith   its mark when the grid came
//   knownMark   the mark that the user knows of. A decision is refused if the server has another.
//   saving      how many decisions about it are on their way
//   decided     whether this tab has saved one
//   wasInView   whether it has been on the screen
//   unreadable  whether its picture failed to load

export function newCard(fromServer) {
  return { ...fromServer, shownWith: fromServer.mark, knownMark: fromServer.mark, saving: 0 };
}

// Returns the names of cards, or of classes.
export function namesOf(items) {
  return items.map((item) => item.name);
}

function sameMark(first, second) {
  return first.label === second.label && first.status === second.status;
}

export function isDone(card) {
  return card.decided || card.unreadable || !sameMark(card.mark, card.shownWith);
}

export function isOpen(card) {
  return !card.saving && !isDone(card);
}

export function changedElsewhere(card) {
  return !card.saving && !sameMark(card.mark, card.knownMark);
}

// The outline passes over a photo only if the user knows that it is done.
export function awaitsKey(card) {
  return isOpen(card) || changedElsewhere(card);
}

// Notes that the user has seen what another tab did to this photo, and so may change it.
export function acknowledge(card) {
  if (changedElsewhere(card)) card.knownMark = card.mark;
}
