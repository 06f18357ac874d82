// Stacked bars and the roofline plot.

const PARTS = [
  ["compute_us", "compute", "Compute"],
  ["exposed_communication_us", "communication", "Exposed communication"],
  ["exposed_memory_us", "memory", "Exposed copies"],
  ["idle_us", "idle", "Idle"],
];
const FAMILY_COLOURS = {
  matmul: "compute", convolution: "compute", attention: "other", norm: "communication",
  reduction: "bad", elementwise: "memory",
};

const shape = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const legend = (entries) =>
  el("div", { class: "legend" }, entries.map(([colour, label]) =>
    el("span", {}, el("i", { style: `background: var(--${colour})` }), label)));

// Each bar is {label, text, segments: [{size, colour, text, tip}]}. All share one scale.
function bars(rows) {
  const scale = largest(rows.map((row) => sum(row.segments.map((part) => part.size)))) || 1;
  const segment = ({ size, colour, text, tip: about }) =>
    el("div", { class: colour, style: `width: ${(100 * size) / scale}%; background: var(--${colour})`, ...hover(about) },
      size / scale > 0.05 && text);
  return el("div", { class: "bars" }, rows.flatMap((row) => [
    el("span", { title: row.label }, row.label),
    el("div", { class: "bar" }, row.segments.map(segment)),
    el("span", {}, row.text),
  ]));
}

function breakdown(label, row) {
  const parts = row.busy_us == null ? [["host_us", "host", "Host"]] : PARTS;
  const whole = row.span_us ?? row.host_us;
  const segments = parts.map(([key, colour, name]) => ({
    size: row[key], colour, text: `${Math.round((100 * row[key]) / whole)}%`, tip: `${name}: ${time(row[key])}`,
  }));
  return { label, text: time(whole), segments };
}

function logAxis(values, from, to) {
  const low = Math.floor(-largest(values.map((value) => -Math.log10(value))));
  const high = Math.max(low + 1, Math.ceil(largest(values.map(Math.log10))));
  const place = (value) => from + ((Math.log10(value) - low) / (high - low)) * (to - from);
  const ticks = Array.from({ length: high - low + 1 }, (_, at) => 10 ** (low + at));
  return { place, ticks, low: 10 ** low, high: 10 ** high };
}

function roofs(peak, x, y) {
  if (!peak?.gbps) return [];
  const slope = peak.gbps / 1000;
  const rates = ["bf16" in peak.tflops ? "bf16" : "fp16", "fp32"].filter((dtype) => peak.tflops[dtype]);
  const top = rates.length ? largest(rates.map((dtype) => peak.tflops[dtype])) : y.high;
  const line = (x1, y1, x2, y2) => shape("line", {
    x1: x.place(x1), y1: y.place(y1), x2: x.place(x2), y2: y.place(y2), stroke: "var(--ink)", "stroke-width": 1.5,
  });
  const label = (at, rate, text) => shape("text", { x: x.place(at) - 8, y: y.place(rate) - 7, "text-anchor": "end" }, text);
  const [from, to] = [Math.max(x.low, y.low / slope), Math.min(x.high, top / slope)];
  const middle = Math.sqrt(from * to);
  return [
    line(from, from * slope, to, to * slope),
    label(middle, middle * slope, `${figure(peak.gbps)} GB/s`),
    ...rates.flatMap((dtype) => [
      line(peak.tflops[dtype] / slope, peak.tflops[dtype], x.high, peak.tflops[dtype]),
      label(x.high, peak.tflops[dtype], `${dtype} ${figure(peak.tflops[dtype])} TFLOP/s`),
    ]),
  ];
}

function roofline(points, peak) {
  const [width, height, left, bottom] = [1160, 420, 70, 375];
  const rates = peak?.gbps ? ["bf16", "fp16", "fp32"].map((dtype) => peak.tflops[dtype]).filter(Boolean) : [];
  const ridges = rates.map((rate) => (2000 * rate) / peak.gbps);
  const x = logAxis([...points.map((p) => p.flops / p.bytes), ...ridges], left, width - 24);
  const y = logAxis([...points.map((p) => p.tflops), ...rates], bottom, 24);
  const rule = (x1, y1, x2, y2) => shape("line", { x1, y1, x2, y2, stroke: "var(--line)" });
  const text = (at, level, anchor, words, more = {}) => shape("text", { x: at, y: level, "text-anchor": anchor, ...more }, words);
  const longest = largest(points.map((p) => p.time_us));
  const dot = (p) => shape("circle", {
    cx: x.place(p.flops / p.bytes), cy: y.place(p.tflops), r: 3 + 13 * Math.sqrt(p.time_us / longest),
    fill: `var(--${FAMILY_COLOURS[p.family]})`, "fill-opacity": 0.6, stroke: "var(--card)",
    ...hover(`${p.operator} ${p.shapes}\n${time(p.time_us)} in ${p.calls} calls\n` +
      `${figure(p.tflops)} TFLOP/s, ${figure(p.gbps)} GB/s` +
      (p.roofline_percent == null ? "" : `\n${share(p.roofline_percent)} of the roofline`)),
  });
  return shape("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "Roofline plot" },
    x.ticks.flatMap((t) => [rule(x.place(t), 24, x.place(t), bottom), text(x.place(t), bottom + 17, "middle", figure(t))]),
    y.ticks.flatMap((t) => [rule(left, y.place(t), width - 24, y.place(t)), text(left - 7, y.place(t) + 4, "end", figure(t))]),
    text(width / 2, height - 4, "middle", "FLOPs per byte"),
    text(-bottom / 2, 12, "middle", "TFLOP/s", { transform: "rotate(-90)" }),
    roofs(peak, x, y), points.map(dot));
}
