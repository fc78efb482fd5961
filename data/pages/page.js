// Everything is already in the page. This only chooses what is shown and how, and writes no HTML.
for (const image of document.querySelectorAll(".picture img")) {
  image.addEventListener("click", () => image.classList.toggle("large"));
}

// A table that is wider than its place becomes a card for each row.
const fit = frame => {
  for (const table of frame.querySelectorAll("table")) {
    table.classList.remove("cards");
    if (table.offsetWidth <= frame.clientWidth + 1) continue;
    const headers = [...table.querySelectorAll("thead tr, tr:first-child:not(:has(td))")];
    const nameOf = cell => headers.map(row => row.cells[cell.cellIndex]?.textContent).join(" ");
    for (const cell of table.querySelectorAll("tbody :is(td, th)")) cell.dataset.name = nameOf(cell);
    if (!table.tHead && headers.length) table.createTHead().append(headers[0]);
    table.classList.add("cards");
  }
};
const widths = new WeakMap();
const resized = new ResizeObserver(entries => {
  for (const {target} of entries) {
    if (widths.get(target) === target.offsetWidth) continue;
    widths.set(target, target.offsetWidth);
    requestAnimationFrame(() => fit(target));
  }
});
for (const frame of document.querySelectorAll(".scroll, .output")) resized.observe(frame);

// The browser of examples. Its state is kept in the history, so that Back returns to it.
const controls = document.querySelector("#examples .controls");
if (controls) {
  const [patch, outcome, search, previous, next, position] =
    ["patch", "outcome", "search", "previous", "next", "position"].map(id => document.getElementById(id));
  const examples = [...document.querySelectorAll(".example")];
  const rowOf = example => example.querySelector(`tr[data-patch="${patch.value}"]`);
  let found = examples, place = 0;

  // The chosen patch's row is repeated above the prompts, where it is always in view.
  const pick = example => {
    document.querySelector(".picked")?.remove();
    document.querySelector("tr.chosen")?.classList.remove("chosen");
    if (!example) return;
    const row = rowOf(example), table = document.createElement("table");
    table.className = "picked";
    table.append(row.closest("table").tHead.cloneNode(true));
    table.createTBody().append(row.cloneNode(true));
    row.classList.add("chosen");
    example.querySelector("h3").after(table);
  };
  const remember = () => history.replaceState(
    {patch: patch.value, outcome: outcome.value, search: search.value, place}, "");
  const show = () => {
    for (const example of examples) example.hidden = example !== found[place];
    pick(found[place]);
    position.textContent = found.length ? `${place + 1} of ${found.length}` : "None match";
    previous.disabled = place < 1;
    next.disabled = place + 1 >= found.length;
  };
  const filter = () => {
    const current = found[place], words = search.value.toLowerCase();
    found = examples.filter(example =>
      rowOf(example)?.dataset.hit.includes(outcome.value) &&
      example.querySelector(".prompts").textContent.toLowerCase().includes(words));
    place = Math.max(found.indexOf(current), 0);
  };
  const after = change => () => { change(); show(); remember(); };
  for (const control of [patch, outcome, search]) control.addEventListener("input", after(filter));
  previous.addEventListener("click", after(() => { place -= 1; }));
  next.addEventListener("click", after(() => { place += 1; }));
  window.addEventListener("hashchange", remember);

  const earlier = history.state;
  if (earlier) for (const control of [patch, outcome, search]) control.value = earlier[control.id];
  filter();
  if (earlier) place = Math.max(Math.min(earlier.place, found.length - 1), 0);
  controls.hidden = false;
  show();
}
