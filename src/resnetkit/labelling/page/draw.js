// Puts the state on the screen. Names are only ever set as text.

import { about, counted } from "./about.js";
import { isDone } from "./cards.js";

export const $ = (selector) => document.querySelector(selector);
export const CLASS_KEYS = [..."1234567890qwertyuiopdfghjklxcvbm"];
export const PAGE = 24;  // photos, in the views that have pages

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child));
  return made;
}

const percent = (share) => `${Math.round(100 * share)}%`;
const text = (content, kind = "span") => element(kind, { className: "text", textContent: content, title: content });
const address = (card, size) => `photo?${new URLSearchParams({ name: card.name, size })}`;

function coloured(target, summary, label) {
  const position = summary.classes.findIndex((one) => one.name === label);
  // Steps of the golden angle keep the hues of neighbouring classes far apart.
  target.style.setProperty("--colour", position < 0 ? "#566273" : `oklch(0.5 0.13 ${250 + 137.5 * position})`);
  return position;
}

function keyOf(summary, label) {
  const key = element("kbd", { className: "class" });
  key.textContent = CLASS_KEYS[coloured(key, summary, label)]?.toUpperCase() ?? "\u00a0";
  return key;
}

export function drawSummary(summary) {
  document.title = $("#table").textContent = summary.table.split(/[\\/]/).pop();
  $("#table").title = summary.table;
  const extras = [
    summary.skipped && `${summary.skipped.toLocaleString("en")} skipped`,
    summary.label_errors && `${counted(summary.label_errors, "likely error")} to review`,
  ];
  const labelled = `${summary.labelled.toLocaleString("en")} of ${counted(summary.photos, "photo")} labelled`;
  $("#progress").textContent = [labelled, ...extras.filter(Boolean)].join("\n");
  $("#reading").hidden = summary.ready === summary.photos;
  $("#reading progress").value = summary.ready / Math.max(1, summary.photos);
  $("#reading span").textContent = summary.failure ?? `Features for ${counted(summary.ready, "photo")} so far. You can label meanwhile.`;
  drawUnreadable(summary);
  const { estimate } = summary;
  $("#estimate strong").textContent = estimate ? `${estimate.interval.map(percent).join(" to ")} right` : "No estimate";
  $("#estimate span").textContent = estimate
    ? `The suggestion matches ${estimate.right} of your ${counted(estimate.photos, "spot check")} (${percent(estimate.right / estimate.photos)}). The range is the 95% interval, for the suggestions in this folder.`
    : summary.needed_for_estimate;
}

function drawUnreadable({ unreadable, unreadable_files: files }) {
  $("#unreadable").hidden = !unreadable;
  $("#unreadable strong").textContent = `Left out: ${counted(unreadable, "unreadable file")}`;
  const lines = files.map(({ path, detail }) => `${path}: ${detail}`);
  if (unreadable > files.length) lines.push(`and ${unreadable - files.length} more`);
  $("#unreadable ul").replaceChildren(...lines.map((line) => element("li", {}, line)));
}

function classButton(command, name, properties, ...children) {
  const button = element("button", properties, ...children);
  Object.assign(button.dataset, { command, name });
  return button;
}

export function drawClasses(summary) {
  const small = (title) => ({ title, ariaLabel: title, className: "quiet" });
  $("#classes").replaceChildren(...summary.classes.map(({ name, photos }) => element(
    "li", {},
    classButton("label", name, { className: "choose", title: name },
      keyOf(summary, name), text(name), element("span", { className: "count quiet" }, photos.toLocaleString("en"))),
    !photos && classButton("remove", name, small(`Remove ${name}`), "×"),
    classButton("rename", name, small(`Rename ${name}`), "✎"),
  )));
}

export function drawChoiceOfClass(summary, only) {
  const options = summary.classes.map(({ name }) => new Option(name, name, false, name === only));
  $("#only").replaceChildren(new Option("Any class", ""), ...options);
}

function drawPaging({ grid, listing }) {
  const total = listing?.id === grid.listingId ? listing?.names.length : null;
  $("#paging").hidden = !grid.listingId || !grid.cards.length;
  $("#paging span").textContent = total ? `${grid.start + 1} to ${grid.start + grid.cards.length} of ${total}` : "";
  $("#earlier").disabled = !total || !grid.start;
  $("#later").disabled = !total || grid.start + PAGE >= total;
}

function drawAbout(state) {
  const { heading, detail = "", command = "", offerNextUp = false } = about(state);
  $("#about strong").textContent = heading;
  $("#about span").textContent = detail;
  $("#about code").hidden = !command;
  if ($("#about code").textContent !== command) $("#about code").textContent = command;  // it may be selected
  $("#about button").hidden = !offerNextUp;
}

// Replaces the grid's pictures. Resolves when each has loaded, or its card is marked as unreadable.
export async function drawPictures(grid, select) {
  $("#grid").classList.toggle("many", grid.cards.length > 12);
  $("#grid").dataset.kind = grid.kind;
  $("#grid").replaceChildren(...grid.cards.map((card, position) => element(
    "figure", { role: "option", title: card.name, onclick: (event) => select(position, event) },
    element("img", { src: address(card, "small"), alt: card.name, draggable: false }), element("figcaption"),
  )));
  await Promise.all(grid.cards.map(async (card, position) => {
    card.unreadable = !await loads($("#grid").children[position].firstChild);
  }));
}

const loads = (image) => new Promise((resolve) => {
  if (image.complete) return resolve(image.naturalWidth > 0);
  image.addEventListener("load", () => resolve(true), { once: true });
  image.addEventListener("error", () => resolve(false), { once: true });
});

// Marks the cards of which at least half is on the screen.
export function noteCardsInView(grid) {
  const frame = $("#grid").getBoundingClientRect();
  const top = Math.max(0, frame.top), bottom = Math.min(innerHeight, frame.bottom, $("footer").getBoundingClientRect().top);
  grid.cards.forEach((card, position) => {
    const box = $("#grid").children[position].getBoundingClientRect(), middle = box.top + box.height / 2;
    if (top <= middle && middle <= bottom) card.wasInView = true;
  });
}

export function drawGrid(state) {
  const { summary, view, grid, cursor, selected } = state;
  for (const tab of document.querySelectorAll("nav [data-view]")) tab.ariaCurrent = tab.dataset.view === view;
  $("#only").hidden = view !== "bulk" && view !== "labelled";
  drawPaging(state);
  drawAbout(state);
  const suggests = grid.cards.some((card) => card.suggestions.length);
  for (const action of ["accept", "acceptAll"]) $(`[data-action=${action}]`).disabled = !suggests;

  const shown = $("#grid");
  grid.cards.forEach((card, position) => {
    const figure = shown.children[position];
    figure.ariaSelected = selected.has(position);
    figure.className = card.saving ? "saving" : isDone(card) ? "done" : "";
    coloured(figure, summary, card.mark.label);
    figure.firstChild.style.visibility = card.unreadable ? "hidden" : "";
    // A click is lost if what is under the pointer is replaced before the button is released.
    const wanted = element("figcaption", {}, ...caption(summary, card, grid.kind));
    if (!wanted.isEqualNode(figure.lastChild)) figure.lastChild.replaceWith(wanted);
  });
  const current = grid.cards[cursor];
  if (!current) $("#large").hidden = true;
  if (!$("#large").hidden) {
    if ($("#large img").getAttribute("src") !== address(current, "large")) $("#large img").src = address(current, "large");
    $("#large p").textContent = `${current.name}: ${shown.children[cursor].lastChild.innerText.replaceAll("\n", " ")}`;
  }
}

function caption(summary, card, kind) {
  if (card.unreadable) return [text("Unreadable, left out")];
  if (card.saving) return ["Saving…"];
  if (isDone(card)) return [text(card.mark.status === "skipped" ? "Skipped" : card.mark.label ? `✓ ${card.mark.label}` : "No label")];
  const [first, second] = card.suggestions;
  const aside = (word, label) => element("span", { className: "other quiet" }, word, keyOf(summary, label), text(label));
  if (first) return [keyOf(summary, first), text(`${first}?`, "strong"), card.label ? aside("was", card.label) : second && aside("or", second)];
  if (card.mark.status === "skipped" && kind !== "skipped") return [text("Skipped")];
  return card.label && kind !== "check" ? [keyOf(summary, card.label), text(card.label)] : [element("span", { className: "quiet" }, "Which class?")];
}

// A `warning` stays until it is dismissed. An `outage` goes by itself when the server answers again.
export function drawProblem({ warning, outage }) {
  $("#problem").hidden = !warning && !outage;
  $("#problem span").textContent = warning ? `${warning} Keys do nothing until you go on.` : outage ?? "";
  $("#problem button").hidden = !warning;
}
