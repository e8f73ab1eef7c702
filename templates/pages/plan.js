// The address says which box is chosen, so links, bookmarks and the Back button all work.
const byId = (id) => document.getElementById(id);
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const boxes = new Map(all(".box").map((box) => [box.dataset.id, box]));
const groups = all(".box.group");
const filters = all("button[data-kind]");
const search = byId("search");
let chosen = null;
let matches = groups;

const marks = new Map(groups.map((box) => [box, markFor(box)]));
byId("strip").append(...marks.values());

// A group is found by anything in its own details.
const texts = new Map(
  groups.map((box) => {
    const parts = all("[data-searched]", byId(`about-${box.dataset.id}`).content);
    return [box, parts.map((part) => part.textContent).join(" ").toLowerCase()];
  }),
);

function markFor(box) {
  const mark = Object.assign(document.createElement("a"), { href: box.hash, tabIndex: -1 });
  mark.title = box.dataset.id;
  mark.dataset.kind = box.dataset.kind;
  return mark;
}

function showChosen() {
  chosen?.removeAttribute("aria-current");
  chosen = boxes.get(location.hash.slice(1));
  chosen?.setAttribute("aria-current", "true");
  const isNear = marks.get(chosen)?.classList.contains("seen");
  chosen?.scrollIntoView({ block: isNear ? "nearest" : "center", inline: "nearest" });

  const id = chosen?.dataset.id;
  for (const wire of all(".wire")) {
    const lit = wire.dataset.from === id || wire.dataset.to === id;
    wire.classList.toggle("lit", lit);
    if (lit) wire.parentNode.append(wire); // over the others in its lane
  }

  const detail = byId("detail");
  detail.replaceChildren(byId(`about-${id ?? "plan"}`).content.cloneNode(true));
  for (const slot of all("[data-source]", detail)) {
    slot.append(byId(`source-${slot.dataset.source}`).content.cloneNode(true));
  }
  detail.scrollTop = 0;
  showCount();
}

function showMatches() {
  const words = search.value.toLowerCase().split(/\s+/);
  const kinds = filters.filter((b) => b.ariaPressed === "true").map((b) => b.dataset.kind);
  const isMatch = (box) =>
    (!kinds.length || kinds.includes(box.dataset.kind)) &&
    words.every((word) => texts.get(box).includes(word));
  for (const box of groups) {
    const dim = !isMatch(box);
    for (const element of [box, marks.get(box)]) element.classList.toggle("dim", dim);
  }
  matches = all(".box.group:not(.dim)");
  showCount();
}

function showCount() {
  const place = matches.indexOf(chosen) + 1;
  const count = `${matches.length} group${matches.length === 1 ? "" : "s"}`;
  byId("found").textContent = place ? `${place} of ${count}` : count;
}

// To the next match after the chosen box, or the one before it, and round at the ends.
function move(direction) {
  const order = direction > 0 ? matches : [...matches].reverse();
  const side = direction > 0 ? Node.DOCUMENT_POSITION_FOLLOWING : Node.DOCUMENT_POSITION_PRECEDING;
  const next = order.find((box) => chosen?.compareDocumentPosition(box) & side) ?? order[0];
  if (next) location.hash = next.hash;
}

const inView = new IntersectionObserver((entries) => {
  for (const each of entries) marks.get(each.target).classList.toggle("seen", each.isIntersecting);
});
groups.forEach((box) => inView.observe(box));

for (const button of filters) {
  button.addEventListener("click", () => {
    button.ariaPressed = String(button.ariaPressed !== "true");
    showMatches();
  });
}
byId("next").addEventListener("click", () => move(1));
byId("previous").addEventListener("click", () => move(-1));
byId("detail").addEventListener("click", ({ target }) => {
  if (target.dataset.find) {
    search.value = target.dataset.find;
    showMatches();
  }
});
search.addEventListener("input", showMatches);
addEventListener("hashchange", showChosen);
addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const actions =
    event.target === search
      ? { Enter: () => move(event.shiftKey ? -1 : 1) }
      : { j: () => move(1), k: () => move(-1), "/": () => search.focus() };
  if (event.key in actions) {
    event.preventDefault();
    actions[event.key]();
  }
});
showChosen();
showMatches();
