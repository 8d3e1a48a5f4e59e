// Puts the state on the screen. Names are only ever set as text, never as HTML.

import { about, counted, errorsToReview } from "./about.js";
import { isDone } from "./cards.js";

export const CLASS_KEYS = [..."1234567890qwertyuiopdfghjklxcvbm"];
export const PAGE_SIZE = 24; // LARGE_GRID_SIZE in ordering.py
const SMALL_GRID_SIZE = 12; // GRID_SIZE there
const GOLDEN_ANGLE = 137.5; // steps of it keep the hues of neighbouring classes far apart
const FIRST_HUE = 250;
const NO_CLASS_COLOUR = "#566273";
const NO_BREAK_SPACE = "\u00a0";

export function $(selector) {
  return document.querySelector(selector);
}

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Returns an element that cuts long text short, and shows all of it in a tooltip.
function text(content, tag = "span") {
  return element(tag, { className: "text", textContent: content, title: content });
}

function percent(fraction) {
  return `${Math.round(100 * fraction)}%`;
}

function positionOfClass(summary, label) {
  return summary.classes.findIndex(({ name }) => name === label);
}

function setClassColour(node, position) {
  const hue = FIRST_HUE + GOLDEN_ANGLE * position;
  node.style.setProperty("--colour", position < 0 ? NO_CLASS_COLOUR : `oklch(0.5 0.13 ${hue})`);
}

// Returns a key cap in the class's colour. It is blank if the class has no key.
function classKey(summary, label) {
  const position = positionOfClass(summary, label);
  const letter = CLASS_KEYS[position]?.toUpperCase() ?? NO_BREAK_SPACE;
  const key = element("kbd", { className: "class" }, letter);
  setClassColour(key, position);
  return key;
}

// The side panel

export function drawSummary(summary) {
  const fileName = summary.table.split(/[\\/]/).pop();
  document.title = fileName;
  $("#table").textContent = fileName;
  $("#table").title = summary.table;
  drawProgress(summary);
  drawUnreadable(summary);
  drawEstimate(summary);
}

function drawProgress(summary) {
  const labelled = summary.labelled.toLocaleString("en");
  const lines = [`${labelled} of ${counted(summary.photos, "photo")} labelled`];
  if (summary.skipped) lines.push(`${summary.skipped.toLocaleString("en")} skipped`);
  if (summary.label_errors) lines.push(errorsToReview(summary));
  $("#progress").textContent = lines.join("\n");

  const soFar = `Features for ${counted(summary.ready, "photo")} so far. You can label meanwhile.`;
  $("#reading").hidden = summary.ready === summary.photos;
  $("#reading progress").value = summary.ready / Math.max(1, summary.photos);
  $("#reading span").textContent = summary.failure ?? soFar;
}

function drawUnreadable({ unreadable: count, unreadable_files: files }) {
  const lines = files.map(({ path, detail }) => `${path}: ${detail}`);
  if (count > files.length) lines.push(`and ${count - files.length} more`);
  $("#unreadable").hidden = !count;
  $("#unreadable strong").textContent = `Left out: ${counted(count, "unreadable file")}`;
  $("#unreadable ul").replaceChildren(...lines.map((line) => element("li", {}, line)));
}

function drawEstimate({ estimate, needed_for_estimate: needed }) {
  if (!estimate) {
    $("#estimate strong").textContent = "No estimate";
    $("#estimate span").textContent = needed;
    return;
  }
  const { right, photos, interval } = estimate;
  $("#estimate strong").textContent = `${percent(interval[0])} to ${percent(interval[1])} right`;
  $("#estimate span").textContent =
    `The suggestion matches ${right} of your ${counted(photos, "spot check")} ` +
    `(${percent(right / photos)}). ` +
    "The range is the 95% interval, for the suggestions in this folder.";
}

export function drawClasses(summary) {
  const rows = summary.classes.map(({ name, photos }) => classRow(summary, name, photos));
  $("#classes").replaceChildren(...rows);
}

// Each button says in `data-command` and `data-name` what a click on it does.
function classRow(summary, name, photos) {
  const row = element("li");

  function addButton(command, properties, ...children) {
    const button = element("button", properties, ...children);
    Object.assign(button.dataset, { command, name });
    row.append(button);
  }

  function addIcon(command, title, icon) {
    addButton(command, { title, ariaLabel: title, className: "quiet" }, icon);
  }

  const key = classKey(summary, name);
  const count = element("span", { className: "count quiet" }, photos.toLocaleString("en"));
  addButton("label", { className: "choose", title: name }, key, text(name), count);
  if (!photos) addIcon("remove", `Remove ${name}`, "×");
  addIcon("rename", `Rename ${name}`, "✎");
  return row;
}

// Above the grid

export function drawClassFilter(summary, only) {
  const options = summary.classes.map(({ name }) => new Option(name, name, false, name === only));
  $("#only").replaceChildren(new Option("Any class", ""), ...options);
}

export function drawStatus(message) {
  $("#saved").textContent = message;
}

// A `warning` stays until it is dismissed. An `outage` goes when the server answers again.
export function drawProblem({ warning, outage }) {
  const message = warning ? `${warning} Keys do nothing until you go on.` : outage;
  $("#problem").hidden = !message;
  $("#problem span").textContent = message ?? "";
  $("#problem button").hidden = !warning;
}

function drawTabs({ view }) {
  for (const tab of document.querySelectorAll("nav [data-view]")) {
    tab.ariaCurrent = tab.dataset.view === view;
  }
  $("#only").hidden = view !== "bulk" && view !== "labelled";
}

function drawPaging({ grid, listing }) {
  // Undo can bring back a page of an earlier listing, which cannot be turned.
  const canTurn = listing !== null && listing.id === grid.listingId;
  const total = canTurn ? listing.names.length : 0;
  const range = `${grid.start + 1} to ${grid.start + grid.cards.length} of ${total}`;
  $("#paging").hidden = !grid.listingId || !grid.cards.length;
  $("#paging span").textContent = total ? range : "";
  $("#earlier").disabled = !total || grid.start === 0;
  $("#later").disabled = !total || grid.start + PAGE_SIZE >= total;
}

function drawAbout(state) {
  const { heading, detail = "", command = "", offerNextUp = false } = about(state);
  $("#about strong").textContent = heading;
  $("#about span").textContent = detail;
  $("#about button").hidden = !offerNextUp;
  const code = $("#about code");
  code.hidden = !command;
  // Setting the same text again would clear the user's selection of it.
  if (code.textContent !== command) code.textContent = command;
}

// The grid

function pictureUrl(card, size) {
  return `photo?${new URLSearchParams({ name: card.name, size })}`;
}

// Replaces the grid's pictures. Resolves when each has loaded, or its card is marked `unreadable`.
export async function drawPictures(grid, onClick) {
  const figures = [];
  const loads = [];
  for (const [position, card] of grid.cards.entries()) {
    const src = pictureUrl(card, "small");
    const image = element("img", { src, alt: card.name, draggable: false });
    const figure = element("figure", { role: "option", title: card.name });
    figure.append(image, element("figcaption"));
    figure.onclick = (event) => onClick(position, event);
    figures.push(figure);
    loads.push(noteIfUnreadable(card, image));
  }
  $("#grid").classList.toggle("many", grid.cards.length > SMALL_GRID_SIZE);
  $("#grid").dataset.kind = grid.kind;
  $("#grid").replaceChildren(...figures);
  await Promise.all(loads);
}

async function noteIfUnreadable(card, image) {
  if (!image.complete) {
    await new Promise((resolve) => {
      image.onload = resolve;
      image.onerror = resolve;
    });
  }
  card.unreadable = image.naturalWidth === 0;
}

// Sets `wasInView` on the cards of which at least half is on the screen.
export function noteCardsInView(grid) {
  const frame = $("#grid").getBoundingClientRect();
  const top = Math.max(0, frame.top);
  const bottom = Math.min(innerHeight, frame.bottom, $("footer").getBoundingClientRect().top);
  for (const [position, card] of grid.cards.entries()) {
    const box = $("#grid").children[position].getBoundingClientRect();
    const middle = box.top + box.height / 2;
    if (top <= middle && middle <= bottom) card.wasInView = true;
  }
}

// Brings all but the pictures and the side panel up to date.
export function drawGrid(state) {
  const { summary, grid, selected } = state;
  drawTabs(state);
  drawPaging(state);
  drawAbout(state);
  const hasSuggestions = grid.cards.some((card) => card.suggestions.length > 0);
  $("[data-action=accept]").disabled = !hasSuggestions;
  $("[data-action=acceptAll]").disabled = !hasSuggestions;
  $("[data-action=undo]").disabled = !state.undos.length;

  for (const [position, card] of grid.cards.entries()) {
    const figure = $("#grid").children[position];
    figure.ariaSelected = selected.has(position);
    figure.classList.toggle("saving", card.saving > 0);
    figure.classList.toggle("done", !card.saving && isDone(card));
    setClassColour(figure, positionOfClass(summary, card.mark.label));
    figure.firstChild.style.visibility = card.unreadable ? "hidden" : "";
    // A click is lost if what is under the pointer is replaced before the button is released.
    const caption = element("figcaption", {}, ...captionParts(summary, card, grid.kind));
    if (!caption.isEqualNode(figure.lastChild)) figure.lastChild.replaceWith(caption);
  }
  drawEnlargement(state);
}

function drawEnlargement({ grid, cursor }) {
  const card = grid.cards[cursor];
  if (!card) $("#large").hidden = true;
  if ($("#large").hidden) return;
  const url = pictureUrl(card, "large");
  if ($("#large img").getAttribute("src") !== url) $("#large img").src = url;
  const caption = $("#grid").children[cursor].lastChild.innerText;
  $("#large p").textContent = `${card.name}: ${caption.replaceAll("\n", " ")}`;
}

function captionParts(summary, card, kind) {
  const isSkipped = card.mark.status === "skipped";
  if (card.unreadable) return [text("Unreadable, left out")];
  if (card.saving) return ["Saving…"];
  if (isDone(card)) {
    if (isSkipped) return [text("Skipped")];
    return [text(card.mark.label ? `✓ ${card.mark.label}` : "No label")];
  }
  if (card.suggestions.length) return suggestionParts(summary, card);
  if (isSkipped && kind !== "skipped") return [text("Skipped")];
  if (card.label && kind !== "check") return [classKey(summary, card.label), text(card.label)];
  return [element("span", { className: "quiet" }, "Which class?")];
}

// The best suggestion, and beside it the photo's present label or else the second best.
function suggestionParts(summary, card) {
  const [best, secondBest] = card.suggestions;
  const parts = [classKey(summary, best), text(`${best}?`, "strong")];
  const other = card.label ?? secondBest;
  if (other) {
    const aside = element("span", { className: "other quiet" }, card.label ? "was" : "or");
    aside.append(classKey(summary, other), text(other));
    parts.push(aside);
  }
  return parts;
}
