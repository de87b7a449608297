// The view of one sheet: panning, zooming and the rail. Only the bands in view are in the document.

class GraphView {
  constructor(onSelect, onOpen) {
    this.element = byId("graph");
    this.hits = new Set();
    this.scale = 1;
    this.listen(onSelect, onOpen);
    new ResizeObserver(() => this.sheet && this.render()).observe(this.element);
  }

  show(sheet) {
    if (sheet === this.sheet) return;
    sheet.bands ??= sheet.boxes.length ? sheet.starts.slice(1).map((stop, n) => new Band(sheet, sheet.starts[n], stop)) : [];
    this.element.replaceChildren();
    // The view is held by a point in one band, since the heights of the others may be guesses.
    Object.assign(this, { sheet, bands: sheet.bands, anchor: 0, x: 0, y: -Infinity });
    if (this.bands.length) {
      const first = [...this.ready(0).places.values()].filter(({ y }) => y < this.element.clientHeight);
      const left = Math.min(...first.map(({ x, width }) => x - width / 2));
      const right = Math.max(...first.map(({ x, width }) => x + width / 2));
      this.scale = clamp((this.element.clientWidth - 60) / (right - left), 0.75, 1);
      this.x = (left + right) / 2;
    }
    this.render();
    this.drawTicks();
  }

  ready(number) {
    const [above, band, below] = [-1, 0, 1].map((step) => this.bands[number + step]);
    if (!band.element) {
      band.layOut();
      if (above?.element) band.joinTo(above);
      if (below?.element) below.joinTo(band);
    }
    return band;
  }

  // Makes the anchor the band that holds the top of the view, and keeps the view on the sheet.
  settle(height) {
    const last = this.bands.length - 1;
    if (this.anchor === last) this.y = Math.min(this.y, this.ready(last).height - height / 3);
    while (this.y < 0 && this.anchor > 0) this.y += this.ready(--this.anchor).height;
    while (this.anchor < last && this.y > this.ready(this.anchor).height) this.y -= this.bands[this.anchor++].height;
    if (this.anchor === last) this.y = Math.min(this.y, this.ready(last).height);
    this.y = Math.max(this.y, -44 / this.scale);
  }

  render() {
    if (!this.bands.length) return;
    const { scale, element } = this, height = element.clientHeight / scale;
    this.settle(height);
    const visible = new Set(), rowAt = (band, y) => band.start + clamp(y / band.height, 0, 1) * (band.stop - band.start);
    let lastRow = 0, n = this.anchor;
    for (let top = -this.y; n < this.bands.length && top < height + ROW_GAP; n++) {
      const band = this.ready(n), left = element.clientWidth / 2 - this.x * scale;
      band.element.style.transform = `translate(${Math.round(left)}px, ${Math.round(top * scale)}px) scale(${scale})`;
      if (!band.element.isConnected) element.append(band.element);
      this.highlight(band);
      visible.add(band.element);
      lastRow = rowAt(band, height - top);
      top += band.height;
    }
    for (const child of [...element.children]) if (!visible.has(child)) child.remove();
    this.prepare([n, this.anchor - 1]);
    const rows = this.sheet.starts.at(-1), firstRow = rowAt(this.bands[this.anchor], this.y);
    Object.assign(byId("thumb").style, { top: percent(firstRow / rows), height: percent((lastRow - firstRow) / rows) });
  }

  // The bands just out of view are laid out in a pause, so that scrolling need not wait for them.
  prepare(numbers) {
    clearTimeout(this.pause);
    this.pause = setTimeout(() => numbers.forEach((n) => this.bands[n] && this.ready(n)), 150);
  }

  highlight(band) {
    for (const [spot, { element }] of band.places) {
      element.classList.toggle("selected", spot === this.selected);
      element.classList.toggle("hit", this.hits.has(spot));
    }
    for (const [{ source, target }, path] of band.paths) {
      path.classList.toggle("selected", source === this.selected || target === this.selected);
    }
  }

  setHits(hits) {
    this.hits = new Set(hits);
    this.render();
    this.drawTicks();
  }

  drawTicks() {
    const canvas = byId("ticks"), pen = canvas.getContext("2d"), style = getComputedStyle(canvas);
    canvas.height = this.element.clientHeight;
    for (const spot of this.sheet.boxes.filter((each) => each.marks.length || this.hits.has(each))) {
      pen.fillStyle = style.getPropertyValue(this.hits.has(spot) ? "--hit" : "--bad");
      pen.fillRect(0, ((spot.row + 0.5) / this.sheet.starts.at(-1)) * (canvas.height - 3), 1, 3);
    }
  }

  reveal(spot) {
    this.anchor = this.bands.findIndex((band) => band.holds(spot));
    const { x, y } = this.ready(this.anchor).places.get(spot);
    this.scale = Math.max(this.scale, 0.7);
    Object.assign(this, { x, y: y - this.element.clientHeight / 2 / this.scale });
    this.render();
  }

  jump(fraction) {
    if (!this.bands.length) return;
    const row = clamp(fraction, 0, 0.99999) * this.sheet.starts.at(-1);
    this.anchor = this.bands.findIndex((band) => row < band.stop);
    const { start, stop, height } = this.ready(this.anchor);
    Object.assign(this, { x: 0, y: ((row - start) / (stop - start)) * height - this.element.clientHeight / 2 / this.scale });
    this.render();
  }

  pan(right, down) {
    this.x = clamp(this.x + right / this.scale, -4000, 4000);
    this.y += down / this.scale;
    this.render();
  }

  zoom(factor, left = this.element.clientWidth / 2, top = this.element.clientHeight / 2) {
    const scale = clamp(this.scale * factor, 0.15, 2.5), change = 1 / this.scale - 1 / scale;
    this.x += (left - this.element.clientWidth / 2) * change;
    this.y += top * change;
    this.scale = scale;
    this.render();
  }

  listen(onSelect, onOpen) {
    const { element } = this, spotAt = (event) => event.target.closest(".box")?.spot;
    const drags = (target, move) => target.addEventListener("pointerdown", (down) => {
      if (down.button) return;
      const done = new AbortController();
      let before = down;
      this.isDragged = false;
      addEventListener("pointermove", (now) => {
        this.isDragged ||= Math.hypot(now.x - down.x, now.y - down.y) > 4;
        if (!this.isDragged) return;
        move(now, before);
        before = now;
      }, { signal: done.signal });
      for (const end of ["pointerup", "pointercancel"]) addEventListener(end, () => done.abort(), { signal: done.signal });
    });
    const alongRail = (event) => this.jump((event.y - element.getBoundingClientRect().top) / element.clientHeight);
    drags(element, (now, before) => this.pan(before.x - now.x, before.y - now.y));
    drags(byId("rail"), alongRail);
    byId("rail").onclick = alongRail;
    element.onclick = (event) => this.isDragged || onSelect(spotAt(event));
    element.ondblclick = (event) => spotAt(event)?.opens.length && onOpen(report.sheets[spotAt(event).opens[0]]);
    element.addEventListener("wheel", (event) => {
      event.preventDefault();
      const { left, top } = element.getBoundingClientRect(), unit = event.deltaMode ? LINE : 1;
      if (event.ctrlKey || event.metaKey) this.zoom(Math.exp(-clamp(event.deltaY * unit, -30, 30) / 150), event.x - left, event.y - top);
      else this.pan(event.deltaX * unit, event.deltaY * unit);
    }, { passive: false });
    byId("zoom-in").onclick = () => this.zoom(1.25);
    byId("zoom-out").onclick = () => this.zoom(0.8);
  }

  // Whether the key is one of the view's.
  press(key) {
    const page = this.element.clientHeight * 0.85;
    const action = {
      ArrowUp: () => this.pan(0, -80), ArrowDown: () => this.pan(0, 80),
      ArrowLeft: () => this.pan(-80, 0), ArrowRight: () => this.pan(80, 0),
      PageUp: () => this.pan(0, -page), PageDown: () => this.pan(0, page),
      Home: () => this.jump(0), End: () => this.jump(1),
      "+": () => this.zoom(1.25), "=": () => this.zoom(1.25), "-": () => this.zoom(0.8), 0: () => this.zoom(1 / this.scale),
    }[key];
    action?.();
    return Boolean(action);
  }
}
