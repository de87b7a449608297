// One graph's arena: launches run to the right, and addresses upward.

class ArenaView {
  constructor(onSelect) {
    this.onSelect = onSelect;
    this.arenas = (report.arenas ?? []).map((arena) => ({
      ...arena, spots: [], size: arena.blocks.reduce((most, { offset, size }) => Math.max(most, offset + size), 0),
    }));
    for (const spot of spots) if (spot.launch) this.arenas[spot.launch[0]].spots[spot.launch[1]] = spot;
    if (this.arenas.length) this.show(this.arenas.reduce((most, each) => (each.size > most.size ? each : most)));
  }

  show(arena) {
    if (arena === this.arena) return;
    this.arena = arena;
    const { blocks, launches, size } = arena, changes = new Array(launches + 1).fill(0);
    // Coordinates are fractions of 1,000, since SVG loses the precision of large numbers.
    const x = (launch) => (launch / launches) * 1000, y = (bytes) => 1000 - (bytes / size) * 1000;
    const chart = makeSvg("svg", { viewBox: "0 0 1000 1000", preserveAspectRatio: "none" });
    for (const block of blocks) {
      const { offset, start, stop } = block, writer = arena.spots[start], top = y(offset + block.size);
      const about = `${block.type}: ${grouped(block.size)} B at ${grouped(offset)}, launches ${start + 1} to ${stop}, from ${writer?.title}`;
      const place = { x: x(start), y: top, width: x(stop - start), height: y(offset) - top, class: writer ? family(writer) : "" };
      const rectangle = makeSvg("rect", place, makeSvg("title", {}, about));
      rectangle.onclick = () => this.onSelect(writer);
      chart.append(rectangle);
      changes[start] += block.size;
      changes[stop] -= block.size;
    }
    let live = 0, peak = 0;
    const steps = changes.slice(0, -1).map((change, launch) => {
      peak = Math.max(peak, (live += change));
      return `V${y(live)}H${x(launch + 1)}`;
    });
    this.cursor = makeSvg("rect", { class: "cursor", y: 0, height: 1000, width: 0 });
    if (size) chart.append(makeSvg("path", { d: `M0,1000${steps.join("")}` }), this.cursor);
    const facts = [
      size ? `${grouped(size)} B, of which at most ${grouped(peak)} B are live (the line)` : "empty: kernels use only inputs, weights and results",
      arena.isTypical && "at typical sizes, since extents are dynamic",
      this.arenas.length > 1 && `graph ${this.arenas.indexOf(arena) + 1} of ${this.arenas.length}; select a kernel to see its graph's`,
    ];
    byId("arena").hidden = false;
    byId("arena").replaceChildren(make("h2", "", "Arena over time", make("span", "", facts.filter(Boolean).join(" · "))));
    if (size) byId("arena").append(chart, make("p", "", make("span", "", "launch 1"), make("span", "", `launch ${grouped(launches)}`)));
  }

  select(spot) {
    if (spot?.launch) this.show(this.arenas[spot.launch[0]]);
    const width = spot?.launch ? 1000 / this.arena.launches : 0;
    this.cursor?.setAttribute("x", width * (spot?.launch?.[1] ?? 0));
    this.cursor?.setAttribute("width", width);
    this.cursor?.classList.toggle("shown", width > 0);
  }
}
