// The dialog that asks for a class's name.

import { $, element } from "./draw.js";

const MAX_OPTIONS = 8;
const ARROW_STEPS = { ArrowDown: 1, ArrowUp: -1 };

// Opens the dialog with the text `start`. Given `classes`, it offers those that match the typing.
// Calls `onAnswer` with the chosen or typed name, unless the dialog is dismissed.
export function askName(question, { start = "", classes = null }, onAnswer) {
  const input = $("#naming input");
  let options = [];
  let chosen = 0;

  function finish(name) {
    $("#naming").close();
    input.blur();
    if (name) onAnswer(name);
  }

  function drawOptions() {
    const items = options.map((name, position) => {
      const item = element("li", { role: "option", className: "text" });
      item.textContent = classes.includes(name) ? name : `Add “${name}”`;
      item.ariaSelected = position === chosen;
      item.onclick = () => finish(name);
      return item;
    });
    $("#naming ul").replaceChildren(...items);
  }

  function offerOptions() {
    options = classes ? completions(input.value, classes) : [];
    chosen = 0;
    drawOptions();
  }

  input.oninput = offerOptions;
  input.onkeydown = (event) => {
    const step = ARROW_STEPS[event.key];
    if (!step || !options.length) return;
    event.preventDefault();
    chosen = (chosen + step + options.length) % options.length;
    drawOptions();
  };
  $("#naming form").onsubmit = (event) => {
    event.preventDefault();
    finish(classes ? options[chosen] : input.value.trim());
  };
  $("#naming label span").textContent = question;
  input.value = start;
  offerOptions();
  $("#naming").showModal();
  input.select();
}

// Returns the class that is `text`, those that start with it, `text` itself if it would be a new
// class, and then those that only contain it.
function completions(text, classes) {
  const typed = text.trim().replace(/\s+/g, " ").normalize();
  const wanted = typed.toLowerCase();
  const equal = classes.filter((name) => name.toLowerCase() === wanted);
  const starting = classes.filter((name) => name.toLowerCase().startsWith(wanted));
  const containing = classes.filter((name) => name.toLowerCase().includes(wanted));
  const options = [...equal, ...starting.slice(0, MAX_OPTIONS - 1)]; // leaves room for a new one
  if (typed && !equal.length) options.push(typed);
  options.push(...containing);
  return [...new Set(options)].slice(0, MAX_OPTIONS);
}
