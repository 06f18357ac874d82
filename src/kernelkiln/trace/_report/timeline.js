// A zoomable timeline on a canvas. Times are nanoseconds.

const LANE_HEIGHT = 20;
const AXIS_HEIGHT = 22;
const LANE_COLOURS = ["compute", "communication", "memory", "other", "host", "mark"];

class Timeline {
  constructor(captures, nameOf) {
    this.lanes = captures.flatMap((capture) => [
      ...(captures.length > 1 ? [{ title: nameOf(capture), start: [], heading: true }] : []),
      ...capture.lanes.map((lane) => {
        let at = capture.offset;
        return { ...lane, names: capture.names, start: lane.gap.map((gap) => (at += gap)) };
      }),
    ]);
    this.whole = Math.max(1, largest(captures.map((capture) => capture.offset + capture.length)));
    this.range = el("span", { class: "soft", id: "range" });
    this.canvas = el("canvas", {
      role: "img", "aria-label": "Timeline",
      style: `height: ${AXIS_HEIGHT + this.lanes.length * LANE_HEIGHT}px`,
      onpointerdown: (event) => this.canvas.setPointerCapture(event.pointerId),
      onpointermove: (event) => this.move(event),
      onpointerleave: (event) => showTip(event, ""),
      ondblclick: (event) => this.zoom(0.25, this.instant(event.offsetX)),
    });
    this.canvas.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
    [this.from, this.length] = [0, this.whole];
    new ResizeObserver(() => this.draw()).observe(this.canvas);
  }

  controls() {
    const button = (label, factor) =>
      el("button", { onclick: () => this.zoom(factor, this.from + this.length / 2) }, label);
    const reset = el("button", { onclick: () => this.show(0, this.whole) }, "Reset");
    return el("div", { class: "controls" }, button("Zoom in", 1 / 3), button("Zoom out", 3), reset, this.range);
  }

  get gutter() { return Math.min(170, this.canvas.clientWidth / 3); }
  get scale() { return (this.canvas.clientWidth - this.gutter) / this.length; }
  instant(x) { return this.from + (x - this.gutter) / this.scale; }

  show(from, length) {
    this.length = length;
    this.from = Math.max(0, Math.min(from, this.whole - length));
    this.draw();
  }

  zoom(factor, centre) {
    const length = Math.min(this.whole, Math.max(100, this.length * factor));
    this.show(centre - ((centre - this.from) * length) / this.length, length);
  }

  wheel(event) {
    if (!event.ctrlKey && !event.metaKey) return; // a plain wheel scrolls the page
    event.preventDefault();
    this.zoom(event.deltaY > 0 ? 1.4 : 1 / 1.4, this.instant(event.offsetX));
  }

  move(event) {
    if (event.buttons) return this.show(this.from - event.movementX / this.scale, this.length);
    const lane = this.lanes[Math.floor((event.offsetY - AXIS_HEIGHT) / LANE_HEIGHT)];
    const [at, slack] = [this.instant(event.offsetX), 1 / this.scale];
    const found = lane?.start.findLastIndex((start, i) => start - slack <= at && at <= start + lane.length[i] + slack);
    if (!(found >= 0) || event.offsetX < this.gutter) return showTip(event, "");
    showTip(event, `${this.label(lane, found)}\n${time(lane.length[found] / 1000)} at ${time(lane.start[found] / 1000, 6)}`);
  }

  label(lane, i) {
    const name = lane.names[lane.name[i]] ?? "event";
    return lane.count[i] > 1 ? `${name} and ${lane.count[i] - 1} more` : name;
  }

  draw() {
    const { canvas } = this;
    [canvas.width, canvas.height] = [canvas.clientWidth * devicePixelRatio, canvas.clientHeight * devicePixelRatio];
    const pen = canvas.getContext("2d");
    const style = getComputedStyle(canvas);
    const colour = (name) => style.getPropertyValue(`--${name}`);
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "12px system-ui, sans-serif";
    this.drawAxis(pen, colour);
    this.lanes.forEach((lane, row) => {
      const top = AXIS_HEIGHT + row * LANE_HEIGHT;
      pen.font = `${lane.heading ? "bold " : ""}12px system-ui, sans-serif`;
      pen.fillStyle = colour(lane.heading ? "ink" : "soft");
      pen.fillText(lane.title, 0, top + 14, lane.heading ? undefined : this.gutter - 8);
      this.drawLane(pen, lane, top, LANE_COLOURS.map(colour));
    });
    this.range.textContent = `${time(this.length / 1000)} from ${time(this.from / 1000, 6)}`;
  }

  drawAxis(pen, colour) {
    const rough = 120 / this.scale;
    const power = 10 ** Math.floor(Math.log10(rough));
    const step = power * [1, 2, 5, 10].find((times) => times * power >= rough);
    for (let at = Math.ceil(this.from / step) * step; at < this.from + this.length; at += step) {
      const x = this.gutter + (at - this.from) * this.scale;
      pen.fillStyle = colour("line");
      pen.fillRect(x, 4, 1, this.canvas.clientHeight);
      pen.fillStyle = colour("soft");
      if (x < this.canvas.clientWidth - 50) pen.fillText(time(at / 1000, 10), x + 4, 14);
    }
  }

  // Slices narrower than a pixel shade it by how much of it they fill, so idle time stays visible.
  drawLane(pen, lane, top, colours) {
    const { gutter, scale, from } = this;
    const width = this.canvas.clientWidth;
    const [filled, tint] = [new Float32Array(width + 1), new Uint8Array(width + 1)];
    for (let i = 0; i < lane.start.length && lane.start[i] < from + this.length; i++) {
      const left = Math.max(gutter, gutter + (lane.start[i] - from) * scale);
      const right = Math.min(width, gutter + (lane.start[i] + lane.length[i] - from) * scale);
      if (right < gutter) continue;
      if (right - left < 1.5) {
        filled[Math.floor(left)] += ((right - left) * lane.tenths_busy[i]) / 10 + 1e-6;
        tint[Math.floor(left)] = lane.colour[i];
        continue;
      }
      [pen.globalAlpha, pen.fillStyle] = [0.3 + 0.07 * lane.tenths_busy[i], colours[lane.colour[i]]];
      pen.fillRect(left, top + 2, right - left - (right - left > 4 ? 1 : 0), LANE_HEIGHT - 4);
      if (right - left > 40) {
        [pen.globalAlpha, pen.fillStyle] = [1, "#fff"];
        pen.fillText(this.label(lane, i).slice(0, (right - left - 6) / 7), left + 3, top + 14, right - left - 6);
      }
    }
    filled.forEach((amount, x) => {
      if (!amount) return;
      [pen.globalAlpha, pen.fillStyle] = [Math.min(1, 0.2 + 0.8 * amount), colours[tint[x]]];
      pen.fillRect(x, top + 2, 1, LANE_HEIGHT - 4);
    });
    pen.globalAlpha = 1;
  }
}
