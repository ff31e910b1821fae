"use strict";

// A viewer measures its frame when it starts, so it is loaded only once it is shown.
function loadViewers() {
  for (const frame of document.querySelectorAll("iframe:not([hidden]):not([srcdoc])")) {
    frame.srcdoc = frame.dataset.page;
  }
}

function show({ currentTarget: control }) {
  const group = control.dataset.switch;
  for (const element of document.querySelectorAll(`[data-of="${group}"]`)) {
    element.hidden = element.dataset.case !== control.value;
  }
  for (const button of document.querySelectorAll(`button[data-switch="${group}"]`)) {
    button.setAttribute("aria-pressed", button.value === control.value);
  }
  loadViewers();
}

function sort({ currentTarget: heading }) {
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const body = heading.closest("table").tBodies[0];
  const text = (row) => row.cells[heading.cellIndex].textContent.trim();
  const order = (a, b) =>
    (a === "n/a") - (b === "n/a") ||
    sign * (Number.isNaN(a - b) ? a.localeCompare(b, "en", { numeric: true }) : a - b);
  body.append(...[...body.rows].sort((a, b) => order(text(a), text(b))));
}

for (const control of document.querySelectorAll("[data-switch]")) {
  control.addEventListener(control.type === "range" ? "input" : "click", show);
}
for (const heading of document.querySelectorAll(".sortable th")) {
  heading.addEventListener("click", sort);
}
loadViewers();
