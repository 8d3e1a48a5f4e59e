// What the page says above the grid.

import { changedElsewhere, isOpen } from "./cards.js";

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

const HOW_TO_START = "Press N to name the class of the outlined photo. After that, each class has a key.";
const GRIDS = {
  review: ["Likely label errors.", "The run disagrees with these labels. Enter takes its suggestion, a class's key sets or keeps that class, and S leaves the photo out of training."],
  teach: ["The photos that teach the most.", "The suggestions are least sure here, so expect to change many."],
  explore: ["A first look at the different kinds of photo.", "Press a class's key, or N for a new class."],
  check: ["Spot check.", "These photos are drawn at random to measure the accuracy. Suggestions and earlier labels are hidden, so that they cannot sway you."],
  bulk: ["The surest photos of one class.", "Change or skip any that are wrong, then press A to accept the rest."],
  labelled: ["Labelled photos.", "Those that fit their class worst come first. Skipping one leaves it out of training."],
  skipped: ["Skipped photos.", "They are left out of training, unless you label them here."],
};

// Returns a `heading` and a `detail`, with a `command` to run or whether to `offerNextUp`.
export function about({ summary, view, only, grid }) {
  if (grid.cards.some(changedElsewhere) && !grid.cards.some(isOpen)) {
    return { heading: "These photos were finished elsewhere.", detail: "Press Esc to go on." };
  }
  if (grid.cards.length) {
    const [heading, detail] = GRIDS[grid.kind];
    return { heading, detail: summary.classes.length ? detail : HOW_TO_START };
  }
  if (view === "labelled") return { heading: only ? `No photo has the class “${only}”.` : "No photos have been labelled." };
  if (view === "skipped") return { heading: "No photos have been skipped." };
  const unlabelled = summary.photos - summary.labelled - summary.skipped;
  if (!unlabelled && !summary.label_errors) return finished(summary);
  const remaining = [];
  if (unlabelled) remaining.push(`${counted(unlabelled, "photo")} to label`);
  if (summary.label_errors) remaining.push(`${counted(summary.label_errors, "likely error")} to review`);
  return { heading: whyEmpty(summary, view, only), detail: `Next up has ${remaining.join(" and ")}.`, offerNextUp: true };
}

function finished(summary) {
  if (!summary.photos) return { heading: "None of the photos can be read." };
  const heading = "Every photo has been labelled or skipped.";
  if (summary.classes.filter(({ photos }) => photos).length < 2) return { heading, detail: "Training needs photos of two classes." };
  return { heading, detail: "Labelled shows any that fit their class badly. To train on them:", command: `resnet train ${summary.train_on}` };
}

function whyEmpty(summary, view, only) {
  if (view === "check") return "No spot checks are waiting.";
  if (summary.ready < summary.photos && !summary.failure) return "More suggestions come as the features are computed.";
  if (!summary.suggests) return "Suggestions begin once two classes have photos, besides the spot checks.";
  return only ? `No more photos are suggested as “${only}”.` : "No suggestions are left to accept.";
}
