// Finds boxes on all sheets. Each word must occur in what the box shows or writes.

const MOST_HITS_SHOWN = 10;

class Search {
  constructor(onHits, goTo) {
    Object.assign(this, { onHits, goTo, field: byId("search"), list: byId("hits"), hits: [], words: [], place: -1 });
    this.field.oninput = () => this.run();
    this.field.onfocus = () => this.showList();
    this.field.onblur = () => (this.list.hidden = true);
    this.list.onmousedown = (event) => event.preventDefault(); // or the list would close before the click
    this.field.onkeydown = (event) => {
      const step = { Enter: event.shiftKey ? -1 : 1, ArrowDown: 1, ArrowUp: -1 }[event.key];
      if (!step || !this.hits.length) return;
      event.preventDefault();
      this.visit((Math.max(this.place + step, -1) + this.hits.length) % this.hits.length);
      this.list.hidden = event.key === "Enter"; // it covers the details
    };
  }

  start(text = this.field.value) {
    this.field.value = text;
    this.field.focus();
    this.field.select();
    this.run();
  }

  run() {
    const textOf = (spot) => (spot.text ??= [
      spot.title, spot.subtitle, spot.kernel?.plan, spot.ops, spot.constants, spot.marks.map(([words]) => words),
      spot.feeds.map(({ type, name }) => [type, name]),
    ].flat(2).join("\n").toLowerCase());
    this.words = this.field.value.toLowerCase().split(/\s+/).filter(Boolean);
    const hits = this.words.length ? spots.filter((spot) => this.words.every((word) => textOf(spot).includes(word))) : [];
    // Whole names come first: `map_1` before `map_10`, and `line 12` before `1x12xf32`.
    const whole = this.words.join(" ");
    const isExact = (spot) => [spot.title, spot.subtitle, ...spot.ops.flat()].some((name) => name.toLowerCase() === whole);
    this.hits = [...hits.filter(isExact), ...hits.filter((spot) => !isExact(spot))];
    this.place = -1;
    this.onHits(this.hits);
    this.showList();
  }

  visit(place) {
    this.place = place;
    this.goTo(this.hits[place]);
    this.showList();
  }

  showList() {
    const { hits, place, words } = this, first = Math.max(place, 0) - (Math.max(place, 0) % MOST_HITS_SHOWN);
    const about = (spot) => {
      const ops = spot.ops.map((op) => op.join(" "));
      return spot.subtitle || (ops.find((op) => op.toLowerCase().includes(words[0])) ?? ops[0]);
    };
    byId("found").textContent = !words.length ? "" : place < 0 ? `${grouped(hits.length)} found` : `${grouped(place + 1)} of ${grouped(hits.length)}`;
    this.list.hidden = !hits.length;
    this.list.replaceChildren(...hits.slice(first, first + MOST_HITS_SHOWN).map((spot, n) =>
      button(`row link ${first + n === place ? "current" : ""}`, () => { this.visit(first + n); this.field.blur(); },
        make("span", "name", spot.title), make("span", "figure", tail(about(spot) ?? "", 34)))));
  }
}
