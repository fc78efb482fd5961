// Every example is already in the page. This only chooses which one is shown, and writes no HTML.
for (const image of document.querySelectorAll(".picture img")) {
  image.addEventListener("click", () => image.classList.toggle("large"));
}
const controls = document.querySelector("#examples .controls");
if (controls) {
  const [patch, outcome, search, previous, next, position] =
    ["patch", "outcome", "search", "previous", "next", "position"].map(id => document.getElementById(id));
  const examples = [...document.querySelectorAll(".example")];
  const rowOf = example => example.querySelector(`tr[data-patch="${patch.value}"]`);
  let found = examples, place = 0;

  const show = () => {
    for (const example of examples) example.hidden = example !== found[place];
    document.querySelector("tr.chosen")?.classList.remove("chosen");
    if (found.length) rowOf(found[place]).classList.add("chosen");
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
    show();
  };
  for (const control of [patch, outcome, search]) control.addEventListener("input", filter);
  previous.addEventListener("click", () => { place -= 1; show(); });
  next.addEventListener("click", () => { place += 1; show(); });
  controls.hidden = false;
  filter();
}
