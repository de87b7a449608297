// The side panel: the whole model's budgets, profile and findings, and the selected box's details.

const MOST_LISTED = 200;

function section(title, note, ...children) {
  return make("section", "", make("h2", "", title, make("span", "", note)), ...children);
}

// A long list grows on request.
function listed(items, row, most = MOST_LISTED) {
  const rows = items.slice(0, most).map(row), rest = items.slice(most);
  const more = button("row more", () => more.replaceWith(...listed(rest, row)), `${grouped(rest.length)} more…`);
  return rest.length ? [...rows, more] : rows;
}

const pair = (name, value) => make("div", "pair", make("span", "", name), make("span", "", value));

// Without a limit there is nothing for a bar to be a part of.
function budgetRow({ name, unit, limit }, use, onclick) {
  const figure = use === null ? "unknown" : limit ? `${grouped(use)} of ${grouped(limit)}${unit}` : grouped(use) + unit;
  const meter = limit && use !== null ? bar(use / limit, use > 0.9 * limit ? "tight" : "") : make("span");
  const cells = [make("span", "", name), meter, make("span", "figure", figure)];
  return onclick ? button("row budget", onclick, cells) : make("div", "row budget", cells);
}

function budgetsSection(goTo) {
  const rows = report.budgets.map((budget) => {
    const most = budget.uses.reduce((a, b) => (b !== null && (a === null || b > a) ? b : a), null);
    const { name, spots: [first] = [] } = kernels.get(report.kernels[budget.uses.indexOf(most)]?.name) ?? {};
    const row = budgetRow(budget, most, most && first && (() => goTo(first)));
    row.title = most === null ? "The target cannot tell" : most ? name : "";
    return row;
  });
  return section("Budgets", "the most that a kernel uses", rows);
}

function kernelRow(kernel, goTo, ...cells) {
  const [first] = kernel.spots, count = kernel.launches > 1 && make("small", "", ` ×${kernel.launches}`);
  const row = button(`row kernel-row ${first ? family(first) : ""}`, () => goTo(first), make("span", "name", kernel.name, count), cells);
  return Object.assign(row, { title: kernel.plan, disabled: !first });
}

function profileSection(goTo) {
  const timed = [...kernels.values()].filter(({ timing }) => timing).sort((a, b) => b.timing.share - a.timing.share);
  const row = (kernel) => kernelRow(kernel, goTo, bar(kernel.timing.share / timed[0].timing.share, "time"),
    make("span", "figure", `${kernel.timing.figures.ms} ms · ${percent(kernel.timing.share)}`));
  return section("Profile", "", report.measured.map((line) => make("p", "", line)), listed(timed, row, 8));
}

function kernelsSection(goTo) {
  const shown = report.budgets.filter(({ limit, uses }) => limit && uses.some(Boolean)).slice(0, 3);
  const meters = (kernel) => shown.map(({ name, unit, limit, uses }) => {
    const use = uses[kernel.number] ?? 0, title = `${name}: ${grouped(use)} of ${grouped(limit)}${unit}`;
    return Object.assign(bar(use / limit, use > 0.9 * limit ? "tight" : ""), { title });
  });
  const heads = make("div", "row kernel-row heads", make("span", "name"), shown.map(({ name }) => make("span", "", name)));
  return section("Kernels", "", heads, listed([...kernels.values()], (kernel) => kernelRow(kernel, goTo, ...meters(kernel))));
}

function sourceSections(goTo, searchFor) {
  const marked = spots.flatMap((spot) => spot.marks.filter(([, why]) => why).map(([words]) => [spot, words]));
  const finding = ([spot, words]) => button("row finding", () => goTo(spot), make("span", "name", nameOf(spot)), make("span", severity(words), words));
  const counts = new Map();
  for (const { kind, title } of spots) if (kind !== "input" && kind !== "result") counts.set(title, (counts.get(title) ?? 0) + 1);
  const ops = [...counts].sort((a, b) => b[1] - a[1]);
  const op = ([name, count]) => button("row op-row", () => searchFor(name), make("span", "name", name), bar(count / ops[0][1]), make("span", "figure", grouped(count)));
  return [
    report.refusal && section("It cannot be compiled", "", make("pre", "bad", report.refusal),
      make("p", "", "The search for uninitialised reads stopped there.")),
    section("Findings", "", marked.length ? listed(marked, finding, 12) : make("p", "", report.refusal ? "No op is marked." : "No unsupported op or uninitialised read was found.")),
    section("Ops", "", listed(ops, op)),
  ];
}

function showOverview(goTo, searchFor) {
  const sections = report.kernels
    ? [budgetsSection(goTo), report.measured.length && profileSection(goTo), kernelsSection(goTo)]
    : sourceSections(goTo, searchFor);
  byId("overview").append(...sections.filter(Boolean));
}

function kernelDetails(spot, goTo) {
  const { plan, number, timing, spots: all } = spot.kernel, place = all.indexOf(spot);
  const step = (by, sign) => button("step", () => goTo(all.at((place + by) % all.length)), sign);
  return [
    pair("plan", plan),
    all.length > 1 && pair("launch", [step(-1, "‹"), ` ${place + 1} of this kernel's ${all.length} `, step(1, "›")]),
    ...Object.entries(timing?.figures ?? {}).map(([name, figure]) => pair(name, figure)),
    ...report.budgets.map((budget) => budgetRow(budget, budget.uses[number])),
  ];
}

function showDetails(spot, goTo, open) {
  const panel = byId("details");
  panel.hidden = !spot;
  if (!spot) return;
  const group = (title, items, row) => (items.length ? [make("h3", "", title), ...listed(items, row, 12)] : []);
  const link = (end) => (edge) => button("row link", () => goTo(edge[end]), make("span", "name", nameOf(edge[end])), make("span", "figure", edge.type));
  const opener = (number) => button("row link", () => open(report.sheets[number]), `▸ ${report.sheets[number].title}`);
  panel.replaceChildren(make("div", "",
    make("h2", "", spot.title, button("close", () => goTo(), "×")),
    spot.subtitle && make("p", "", spot.subtitle),
    spot.marks.map(([words, why]) => make("p", severity(words), why || `Inside: ${words}`)),
    spot.facts.map(([name, value]) => pair(name, value)),
    spot.kernel && kernelDetails(spot, goTo),
    group("Opens", spot.opens, opener),
    group(spot.kernel ? "Fused ops" : "Body", spot.ops, ([op, name]) => pair(op, name)),
    group("Reads", spot.reads, link("source")),
    group("Constants", spot.constants, ([type, name]) => pair(type, name)),
    group("Read by", spot.feeds, link("target"))));
  panel.parentElement.scrollTop = 0;
}
