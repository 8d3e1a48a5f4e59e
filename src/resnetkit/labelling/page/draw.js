// Puts the state on the screen. Names are only ever set as text.

export const $ = (selector) => document.querySelector(selector);
export const CLASS_KEYS = [..."1234567890qwertyuiopdfghjklxcvbm"];

const HOW_TO_START = "Press N to name the class of the outlined photo. After that, each class has a key.";
const ABOUT = {
  review: ["Likely label errors.", "The run disagrees with these labels. Enter takes its suggestion, and a class's key sets or keeps that class."],
  teach: ["The photos that teach the most.", "The suggestions are least sure here, so expect to change many."],
  explore: ["A first look at the different kinds of photo.", "Press a class's key, or N for a new class."],
  check: ["Spot check.", "These photos are drawn at random to measure the accuracy. Suggestions are hidden, so that they cannot sway you."],
  bulk: ["The surest photos of one class.", "Change or skip any that are wrong, then press A to accept the rest."],
  labelled: ["Labelled photos.", "Those that fit their class worst come first. Skipping one takes it out of the table."],
  skipped: ["Skipped photos.", "They are not suggested again, but you can label them here."],
};
const NOTHING = {
  next: ["Every photo has been labelled or skipped.", "Labelled shows any that fit their class badly. To train on them:"],
  bulk: ["There are no suggestions to accept here.", "They begin once two classes have photos."],
  check: ["No more photos are set aside for spot checks.", ""],
  labelled: ["No photos have been labelled here.", ""],
  skipped: ["No photos have been skipped.", ""],
};

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child));
  return made;
}

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const same = (first, second) => first.label === second.label && first.status === second.status;
export const isDone = (card) => card.decided || !same(card.mark, card.shownWith);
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
    summary.unreadable && `${summary.unreadable.toLocaleString("en")} unreadable`,
    summary.label_errors && `${counted(summary.label_errors, "likely error")} to review`,
  ];
  const labelled = `${summary.labelled.toLocaleString("en")} of ${counted(summary.photos, "photo")} labelled`;
  $("#progress").textContent = [labelled, ...extras.filter(Boolean)].join("\n");
  const read = summary.ready + summary.unreadable;
  $("#reading").hidden = read === summary.photos;
  $("#reading progress").value = read / summary.photos;
  $("#reading span").textContent = summary.failure ?? `Features for ${counted(read, "photo")} so far. You can label meanwhile.`;
  const { estimate } = summary;
  $("#estimate strong").textContent = estimate ? `${estimate.interval.map(percent).join(" to ")} right` : "No estimate yet";
  $("#estimate span").textContent = estimate
    ? `The suggestion matches ${estimate.right} of your ${counted(estimate.photos, "spot check")} (${percent(estimate.right / estimate.photos)}). The range is the 95% interval.`
    : "How often the suggestions are right is measured by spot checks, on photos that the model has not learnt from.";
}

export function drawClasses(summary, { choose, rename, remove }) {
  const button = (content, title, action) => element("button", { title, ariaLabel: title, className: "quiet", onclick: action }, content);
  $("#classes").replaceChildren(...summary.classes.map(({ name, photos }) => element(
    "li", {},
    element("button", { className: "choose", title: name, onclick: () => choose(name) },
      keyOf(summary, name), text(name), element("span", { className: "count quiet" }, photos.toLocaleString("en"))),
    !photos && button("×", `Remove ${name}`, () => remove(name)),
    button("✎", `Rename ${name}`, () => rename(name)),
  )));
}

export function drawChoiceOfClass(summary, only) {
  const options = summary.classes.map(({ name }) => new Option(name, name, false, name === only));
  $("#only").replaceChildren(new Option("Any class", ""), ...options);
}

export function drawGrid({ summary, view, grid, cursor, selected }, select) {
  for (const tab of document.querySelectorAll("[data-view]")) tab.ariaCurrent = tab.dataset.view === view;
  const pages = view === "labelled" || view === "skipped";
  $("#only").hidden = view !== "bulk" && view !== "labelled";
  $("#paging").hidden = !pages;
  $("#earlier").disabled = !grid.start;
  $("#later").disabled = !grid.more;
  $("#about code").hidden = view !== "next" || grid.cards.length > 0;
  $("#about code").textContent = `resnet train ${summary.train_on}`;
  [$("#about strong").textContent, $("#about span").textContent] = grid.cards.length ? ABOUT[grid.kind] : NOTHING[view];
  if (grid.cards.length && !summary.classes.length) $("#about span").textContent = HOW_TO_START;
  const suggests = grid.cards.some((card) => card.suggestions.length);
  for (const action of ["accept", "acceptAll"]) $(`[data-action=${action}]`).disabled = !suggests;

  const shown = $("#grid"), names = JSON.stringify(grid.cards.map((card) => card.name));
  shown.classList.toggle("many", grid.cards.length > 12);
  shown.dataset.kind = grid.kind;
  if (shown.names !== names) {
    shown.names = names;
    shown.replaceChildren(...grid.cards.map((card, position) => element(
      "figure", { role: "option", title: card.name, onclick: (event) => select(position, event) },
      element("img", { src: address(card, "small"), alt: card.name, draggable: false }), element("figcaption"),
    )));
  }
  grid.cards.forEach((card, position) => {
    const figure = shown.children[position];
    figure.ariaSelected = selected.has(position);
    figure.className = card.saving ? "saving" : isDone(card) ? "done" : "";
    coloured(figure, summary, card.mark.label);
    figure.lastChild.replaceChildren(...caption(summary, card).filter(Boolean));
  });
  const current = grid.cards[cursor];
  if (!current) $("#large").hidden = true;
  if (!$("#large").hidden) {
    $("#large img").src = address(current, "large");
    $("#large p").textContent = `${current.name}: ${shown.children[cursor].lastChild.innerText.replaceAll("\n", " ")}`;
  }
}

function caption(summary, card) {
  if (card.saving) return ["Saving…"];
  if (isDone(card)) return [text(card.mark.status === "skipped" ? "Skipped" : card.mark.label ? `✓ ${card.mark.label}` : "No label")];
  const [first, second] = card.suggestions;
  const aside = (word, label) => element("span", { className: "other quiet" }, word, keyOf(summary, label), text(label));
  if (first) return [keyOf(summary, first), text(`${first}?`, "strong"), card.label ? aside("was", card.label) : second && aside("or", second)];
  return card.label ? [keyOf(summary, card.label), text(card.label)] : [element("span", { className: "quiet" }, "Which class?")];
}

export function drawProblem(message) {
  $("#problem").hidden = !message;
  $("#problem").textContent = message ?? "";
}
