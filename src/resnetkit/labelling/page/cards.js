// A card is a photo in the grid. The server gives its `name`, `mark`, `label` and `suggestions`, and the page adds:
//   shownWith   its mark when the grid came
//   knownMark   the mark that the user knows of. A decision is refused if the server has another.
//   saving      how many decisions about it are on their way
//   decided     whether this tab has saved one
//   wasInView   whether it has been on the screen
//   unreadable  whether its picture failed to load

export const sameMark = (first, second) => first.label === second.label && first.status === second.status;
export const isDone = (card) => card.decided || card.unreadable || !sameMark(card.mark, card.shownWith);
export const isOpen = (card) => !card.saving && !isDone(card);
export const changedElsewhere = (card) => !card.saving && !sameMark(card.mark, card.knownMark);

// The outline passes over a photo only if the user knows that it is done.
export const awaitsKey = (card) => isOpen(card) || changedElsewhere(card);
