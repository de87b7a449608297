// Lays out and draws one band of a sheet's rows. bands.py has chosen the rows.

const LETTER = 6.7, LINE = 17, HEAD = 27, MOST_LETTERS = 36, ROW_GAP = 38, BAND_GAP = 4;

// What a box shows under its title: each line is a class, a text and a fainter text.
function linesOf(spot) {
  const some = (className, items, most) => items.length <= most
    ? items.map((item) => [className, ...item])
    : [...some(className, items.slice(0, most - 1), most), [className, "", `and ${grouped(items.length - most + 1)} more`]];
  const far = spot.reads.filter((edge) => edge.isFar);
  const farFeeds = spot.feeds.filter((edge) => edge.isFar).length;
  const isPort = spot.kind === "input" || spot.kind === "result";
  const constants = spot.constants.map(([type, name]) => (name.endsWith("(empty)") ? "empty" : type || name));
  return [
    ...some("far", far.map(({ source, type }) => [`↑ ${tail(source.title, 20)}`, type]), 3),
    ...(spot.subtitle && !isPort ? [["", "", spot.subtitle]] : []),
    ...(spot.kernel ? some("fused", spot.ops, 5) : spot.ops.length ? [["fused", spot.ops.map(([op]) => op.split(".").pop()).join(" "), ""]] : []),
    ...(constants.length && !spot.kernel ? [["constant", "", `◆ ${constants.slice(0, 20).join(", ")}`.replace(/(?<=^.{32}).+/s, "…")]] : []),
    ...[...new Set(spot.marks.map(([words, why]) => (why ? `⚠ ${words}` : `⚠ inside: ${words}`)))].map((words) => ["mark", words, ""]),
    ...(farFeeds ? [["far", "", `↓ ${grouped(farFeeds)} far reader${farFeeds > 1 ? "s" : ""}`]] : []),
  ];
}

function asideOf(spot) {
  if (spot.kind === "input" || spot.kind === "result") return spot.subtitle;
  if (spot.kernel?.timing) return percent(spot.kernel.timing.share);
  return spot.opens.length ? "▸" : "";
}

function drawBox(spot) {
  const fitted = ([className, text, faint]) => [className, text, tail(faint, Math.max(8, MOST_LETTERS - 1 - text.length))];
  const lines = linesOf(spot).map(fitted), aside = asideOf(spot), severities = spot.marks.map(([words]) => severity(words));
  const lengths = lines.map(([, text, faint]) => text.length + faint.length + 1);
  const letters = Math.min(MOST_LETTERS + 12, Math.max(8, (spot.title.length + aside.length) * 1.1 + 2, ...lengths));
  const element = make("div", `box ${spot.kind} ${family(spot)} ${severities.includes("bad") ? "marked" : severities.length ? "noted" : ""}`,
    make("div", "head", make("b", "", spot.title), make("span", "", aside)),
    lines.map(([className, text, faint]) => make("div", `line ${className}`,
      text && make("b", "", text), faint && make("span", "", faint))));
  element.spot = spot;
  return { element, width: Math.ceil(letters * LETTER) + 24, height: HEAD + lines.length * LINE + (lines.length ? 7 : 0) };
}

function curve(points) {
  return points.map(({ x, y }, n) => {
    if (n === 0) return `M${x},${y}`;
    const middle = (points[n - 1].y + y) / 2;
    return `C${points[n - 1].x},${middle} ${x},${middle} ${x},${y}`;
  }).join("");
}

const isMarked = ({ source, target }) => [source, target].every((end) => end.marks.some(([words, why]) => why && words.startsWith("uninit")));

class Band {
  constructor(sheet, start, stop) {
    Object.assign(this, { sheet, start, stop, height: (stop - start) * 90 });
    this.places = new Map(); // of boxes
    this.paths = []; // each an edge and its element
    this.entries = new Map(); // where edges cross the band's top and bottom
    this.exits = new Map();
  }

  holds(spot) {
    return spot.row >= this.start && spot.row < this.stop;
  }

  layOut() {
    const graph = new dagre.graphlib.Graph({ multigraph: true });
    graph.setGraph({ ranksep: ROW_GAP, nodesep: 26, edgesep: 14, ranker: "tight-tree" });
    for (const spot of this.sheet.boxes.filter((each) => this.holds(each))) {
      this.places.set(spot, drawBox(spot));
      graph.setNode(`box${spot.number}`, this.places.get(spot));
    }
    const routes = new Map();
    for (const edge of this.sheet.edges) {
      const { source, target } = edge;
      if (edge.isFar || source.row >= this.stop || target.row < this.start) continue;
      const ends = [[source, "entry"], [target, "exit"]].map(([spot, port]) => {
        if (this.holds(spot)) return `box${spot.number}`;
        graph.setNode(port + edge.number, { width: 1, height: 1 });
        return port + edge.number;
      });
      const first = source.feeds.find((each) => !each.isFar && each.type === edge.type);
      const label = first === edge && this.holds(source) && source.kind !== "input" && target.kind !== "result" ? tail(edge.type, 40) : "";
      const minlen = Math.min(target.row, this.stop) - Math.max(source.row, this.start - 1);
      routes.set(edge, { label, minlen, weight: minlen > 1 ? 1 : 4, width: label.length * 6.2, height: label ? 4 : 0, labelpos: "r", labeloffset: 7 });
      graph.setEdge(...ends, routes.get(edge), `edge${edge.number}`);
    }
    this.holdRows(graph);
    dagre.layout(graph);
    this.draw(routes);
    this.height = graph.graph().height + BAND_GAP;
  }

  // Unseen edges keep the boxes whose own edges are not drawn from all rising to the first row.
  holdRows(graph) {
    const rows = Array.from({ length: this.stop - this.start }, () => []);
    for (const spot of this.places.keys()) rows[spot.row - this.start].push(spot);
    rows.slice(1).forEach((row, above) => row.forEach(({ number, reads, feeds }, place) => {
      if (reads.some(({ isFar }) => !isFar) || (!reads.length && feeds.some(({ isFar }) => !isFar))) return;
      graph.setEdge(`box${rows[above][Math.min(place, rows[above].length - 1)].number}`, `box${number}`, {});
    }));
  }

  draw(routes) {
    const places = [...this.places.values()];
    const middle = places.map(({ x }) => x).sort((a, b) => a - b)[places.length >> 1];
    this.svg = makeSvg("svg", { width: 1, height: 1 });
    this.element = make("div", "band", this.svg, places.map(({ element }) => element));
    for (const place of places) {
      place.x -= middle;
      const { x, y, width, height } = place;
      const style = { left: x - width / 2, top: y - height / 2, width, height };
      for (const [name, value] of Object.entries(style)) place.element.style[name] = `${Math.round(value)}px`;
    }
    const border = (place, toward, side) => ({
      x: clamp(toward.x, place.x - place.width / 2 + 14, place.x + place.width / 2 - 14),
      y: place.y + (side * place.height) / 2,
    });
    for (const [edge, route] of routes) {
      const points = route.points.slice(1, -1).map(({ x, y }) => ({ x: x - middle, y }));
      const [from, to] = [this.places.get(edge.source), this.places.get(edge.target)];
      if (route.label) {
        const at = { x: route.x - middle - route.width / 2 + 2, y: route.y + 3 };
        this.svg.append(makeSvg("text", at, route.label));
      }
      if (from) points.unshift(border(from, points[0], 1));
      else this.entries.set(edge, points[0]);
      if (to) points.push(border(to, points.at(-1), -1));
      else this.exits.set(edge, points.at(-1));
      this.addPath(edge, curve(points) + (to ? "m-3,-5l3,5l3,-5" : ""));
    }
  }

  addPath(edge, d) {
    const path = makeSvg("path", { d, class: isMarked(edge) ? "marked" : "" });
    this.svg.prepend(path);
    this.paths.push([edge, path]);
  }

  joinTo(above) {
    for (const [edge, entry] of this.entries) {
      const exit = above.exits.get(edge);
      this.addPath(edge, curve([{ x: exit.x, y: exit.y - above.height }, entry]));
    }
  }
}
