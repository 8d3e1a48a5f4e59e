// A dialog that asks for a class's name, and completes it from those that exist.

import { $, element } from "./draw.js";

const MOST_OPTIONS = 8;

// Calls `answer` with the chosen or typed name, unless the dialog is dismissed.
export function askName(question, { start = "", known = null }, answer) {
  const dialog = $("#naming"), input = dialog.querySelector("input"), list = dialog.querySelector("ul");
  let options = [], chosen = 0;

  function finish(name) {
    dialog.close();
    input.blur();
    if (name) answer(name);
  }

  function draw() {
    list.replaceChildren(...options.map((name, position) => element(
      "li", { role: "option", className: "text", ariaSelected: position === chosen, onclick: () => finish(name) },
      known.includes(name) ? name : `Add “${name}”`,
    )));
  }

  input.oninput = () => {
    if (!known) return draw();
    const typed = input.value.trim().replace(/\s+/g, " ").normalize(), lower = typed.toLowerCase();
    const where = (test) => known.filter((name) => test(name.toLowerCase()));
    const exact = where((name) => name === lower), added = typed && !exact.length ? [typed] : [];
    const starting = where((name) => name.startsWith(lower)).slice(0, MOST_OPTIONS - 1);
    options = [...new Set([...exact, ...starting, ...added, ...where((name) => name.includes(lower))])].slice(0, MOST_OPTIONS);
    chosen = 0;
    draw();
  };
  input.onkeydown = (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!step || !options.length) return;
    event.preventDefault();
    chosen = (chosen + step + options.length) % options.length;
    draw();
  };
  dialog.querySelector("form").onsubmit = (event) => {
    event.preventDefault();
    finish(known ? options[chosen] : input.value.trim());
  };
  dialog.querySelector("label span").textContent = question;
  input.value = start;
  input.oninput();
  dialog.showModal();
  input.select();
}
