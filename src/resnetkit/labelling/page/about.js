// What the page says above the grid.

import { changedElsewhere, isOpen } from "./cards.js";

const HOW_TO_START =
  "Press N to name the class of the outlined photo. After that, each class has a key.";

const ABOUT_GRID = {
  review: {
    heading: "Likely label errors.",
    detail:
      "The run disagrees with these labels. Enter takes its suggestion, a class's key sets or " +
      "keeps that class, and S leaves the photo out of training.",
  },
  teach: {
    heading: "The photos that teach the most.",
    detail: "The suggestions are least sure here, so expect to change many.",
  },
  explore: {
    heading: "A first look at the different kinds of photo.",
    detail: "Press a class's key, or N for a new class.",
  },
  check: {
    heading: "Spot check.",
    detail:
      "These photos are drawn at random to measure the accuracy. Suggestions and earlier labels " +
      "are hidden, so that they cannot sway you.",
  },
  bulk: {
    heading: "The surest photos of one class.",
    detail: "Change or skip any that are wrong, then press A to accept the rest.",
  },
  labelled: {
    heading: "Labelled photos.",
    detail: "Those that fit their class worst come first. Skipping one leaves it out of training.",
  },
  skipped: {
    heading: "Skipped photos.",
    detail: "They are left out of training, unless you label them here.",
  },
};

export function counted(count, noun) {
  const plural = count === 1 ? "" : "s";
  return `${count.toLocaleString("en")} ${noun}${plural}`;
}

// Returns a `heading`, and any of: a `detail`, a `command` to run, and whether to `offerNextUp`.
export function about({ summary, view, only, grid }) {
  if (!grid.cards.length) return aboutEmptyGrid(summary, view, only);
  if (grid.cards.some(changedElsewhere) && !grid.cards.some(isOpen)) {
    return { heading: "These photos were finished elsewhere.", detail: "Press Esc to go on." };
  }
  const { heading, detail } = ABOUT_GRID[grid.kind];
  return { heading, detail: summary.classes.length ? detail : HOW_TO_START };
}

function aboutEmptyGrid(summary, view, only) {
  if (view === "labelled" && only) return { heading: `No photo has the class “${only}”.` };
  if (view === "labelled") return { heading: "No photos have been labelled." };
  if (view === "skipped") return { heading: "No photos have been skipped." };

  const unlabelled = summary.photos - summary.labelled - summary.skipped;
  const remaining = [];
  if (unlabelled) remaining.push(`${counted(unlabelled, "photo")} to label`);
  if (summary.label_errors) remaining.push(errorsToReview(summary));
  if (!remaining.length) return aboutFinishedFolder(summary);
  const detail = `Next up has ${remaining.join(" and ")}.`;
  return { heading: whyEmpty(summary, view, only), detail, offerNextUp: true };
}

export function errorsToReview(summary) {
  return `${counted(summary.label_errors, "likely error")} to review`;
}

function aboutFinishedFolder(summary) {
  if (!summary.photos) return { heading: "None of the photos can be read." };
  const heading = "Every photo has been labelled or skipped.";
  const usedClasses = summary.classes.filter(({ photos }) => photos > 0);
  if (usedClasses.length < 2) return { heading, detail: "Training needs photos of two classes." };
  return {
    heading,
    detail: "Labelled shows any that fit their class badly. To train on them:",
    command: `resnet train ${summary.train_on}`,
  };
}

function whyEmpty(summary, view, only) {
  if (view === "check") return "No spot checks are waiting.";
  if (summary.ready < summary.photos && !summary.failure) {
    return "More suggestions come as the features are computed.";
  }
  if (!summary.suggests) {
    return "Suggestions begin once two classes have photos, besides the spot checks.";
  }
  if (only) return `No more photos are suggested as “${only}”.`;
  return "No suggestions are left to accept.";
}
