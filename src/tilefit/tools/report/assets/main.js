// Joins the parts.

const view = new GraphView(select, openSheet);
const arenaView = new ArenaView(goTo);
const search = new Search((hits) => view.setHits(hits), goTo);

function select(spot) {
  view.selected = spot;
  view.render();
  arenaView.select(spot);
  showDetails(spot, goTo, openSheet);
}

function goTo(spot) {
  if (spot) {
    openSheet(spot.sheet);
    view.reveal(spot);
  }
  select(spot);
}

// The trail leads from a function down to the sheet, and back up to the boxes that open each.
function openSheet(sheet) {
  view.show(sheet);
  const steps = [];
  let top = sheet;
  while (top.parent) {
    const owner = report.sheets[top.parent[0]].boxes[top.parent[1]];
    steps.unshift(button("", () => goTo(owner), "‹"), make("span", "", top.title));
    top = owner.sheet;
  }
  const functions = report.sheets.filter(({ parent }) => !parent);
  const menu = make("select", "", functions.map((each) => new Option(each.title, "", false, each === top)));
  menu.ariaLabel = "Function";
  menu.onchange = () => openSheet(functions[menu.selectedIndex]);
  byId("trail").replaceChildren(functions.length > 1 ? menu : make("span", "", top.title), ...steps);
}

addEventListener("keydown", (event) => {
  const isTyping = event.target.matches("input, select"), hasModifier = event.ctrlKey || event.metaKey || event.altKey;
  if (event.key === "Escape") {
    if (isTyping) search.start("");
    else select();
    view.element.focus();
  } else if (hasModifier ? event.key === "f" && !event.altKey : event.key === "/" && !isTyping) {
    event.preventDefault();
    search.start();
  } else if (!isTyping && !hasModifier && view.press(event.key)) {
    event.preventDefault();
  }
});

byId("title").textContent = report.title;
byId("facts").textContent = report.facts.join(" · ");
showOverview(goTo, (text) => search.start(text));
openSheet(report.sheets[0]);
