// The report's data, and small makers of elements. A string always becomes a text node.

const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("report").textContent);
const kernels = new Map((report.kernels ?? []).map((each, n) => [each.name, { ...each, number: n, spots: [] }]));

// A spot is a box that knows its sheet, its place there and its edges.
const spots = report.sheets.flatMap((sheet) => {
  sheet.boxes = sheet.boxes.map((box, number) => ({
    title: "", subtitle: "", ops: [], constants: [], facts: [], marks: [], opens: [], ...box,
    sheet, number, row: sheet.rows[number], reads: [], feeds: [],
    kernel: box.kind === "kernel" ? kernels.get(box.title) : undefined,
  }));
  const far = new Set(sheet.far);
  sheet.edges = sheet.edges.map(([from, to, type, name], number) => {
    const [source, target] = [sheet.boxes[from], sheet.boxes[to]];
    const edge = { source, target, type, name, number, isFar: far.has(number) };
    source.feeds.push(edge);
    target.reads.push(edge);
    return edge;
  });
  return sheet.boxes;
});
for (const spot of spots) spot.kernel?.spots.push(spot);

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}

function makeSvg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

function button(className, onclick, ...children) {
  return Object.assign(make("button", className, ...children), { onclick });
}

function bar(fraction, className = "") {
  const fill = make("i", className);
  fill.style.width = fraction > 0 ? `max(2px, ${Math.min(fraction, 1) * 100}%)` : "0";
  return make("span", "bar", fill);
}

const grouped = (number) => number.toLocaleString("en-US");
const percent = (fraction) => `${(fraction * 100).toFixed(1)}%`;
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const family = (spot) => (spot.kernel ? `family-${spot.title.replace(/_\d+$/, "").replace(/\W/g, "")}` : "");
const nameOf = (spot) => spot.kernel || !spot.subtitle ? spot.title : `${spot.title} ${spot.subtitle}`;

// Long names differ at their ends, and are often paths.
const tail = (text, most) => (text.length > most ? `…${text.slice(1 - most).replace(/^[^/]*(?=\/.)/, "")}` : text);
const severity = (words) => (words.startsWith("harmless") ? "mild" : "bad");
