// The page of `trace report`.

const FINDINGS_AT_FIRST = 4;
const { captures, devices } = data.summary;
const ranksTellApart = new Set(captures.map((row) => row.rank ?? 0)).size === captures.length;
const captureName = (row) => (ranksTellApart && row.rank != null ? `Rank ${row.rank}` : baseName(row.file));
const deviceName = (row) => captureName(row) + (row.device == null ? "" : `, device ${row.device}`);
const whole = (value) => value.toLocaleString("en");
const [CALLS, TIME, SHARE] = [["calls", "Calls", whole], ["time_us", "Time", time], ["percent", "Share", share]];

function header() {
  const [verdict] = data.advise.verdict;
  const source = captures.length > 1 ? `${captures.length} captures` : baseName(captures[0].file);
  const hardware = [...new Set(devices.map((row) => row.device_name).filter(Boolean))];
  const steps = data.steps.steps.map((row) => row.span_us ?? row.host_us).sort((a, b) => a - b);
  const median = (steps[(steps.length - 1) >> 1] + steps[steps.length >> 1]) / 2;
  const total = (key) => sum(devices.map((row) => row[key]));
  document.title = `${source} · kernelkiln trace`;
  main.append(el("header", {},
    soft(["kernelkiln trace report", source, ...hardware].join(" · ")),
    el("h1", {}, verdict?.verdict ?? "no device events"),
    el("p", { class: "lead" }, verdict?.summary ?? "This trace shows only the host."),
    data.warnings.length > 0 && el("p", { class: "bad" }, `${data.warnings.length} warning(s) from reading: see the notes at the end.`),
    el("div", { class: "tiles" },
      steps.length > 0 && tile("median step", time(median)),
      tile("captured", time(largest(captures.map((row) => row.duration_us)))),
      devices.length > 0 && tile("device events", whole(total("events"))),
      total("communication_us") > 0 &&
        tile("of communication is exposed", share((100 * total("exposed_communication_us")) / total("communication_us"))))));
}

const withCode = (text) => text.split("`").map((piece, at) => (at % 2 ? el("code", {}, piece) : piece));

function findings() {
  const cards = data.advise.findings.map((row) => el("div", { class: "finding" },
    el("div", {},
      el("b", { class: "saving" }, time(row.saving_per_step_us ?? row.saving_us)),
      el("span", { class: "soft" }, `${row.saving_per_step_us == null ? "in all" : "a step"}, ${share(row.saving_percent)}`)),
    el("div", {}, el("h3", {}, row.title), soft(row.evidence), el("p", {}, el("b", {}, "Next: "), withCode(row.next_step)))));
  if (!cards.length) return;
  const rest = cards.splice(FINDINGS_AT_FIRST);
  section("findings", "What to do", soft("Savings are estimates, largest first. They overlap, so do not add them up. The evidence covers all steps."),
    cards, rest.length > 0 && el("details", {}, el("summary", {}, `${rest.length} more`), rest));
}

function timeBreakdown() {
  const byDevice = Map.groupBy(data.steps.steps, deviceName);
  if (!devices.length && !byDevice.size) return;
  const holder = el("div");
  const choice = el("select", { "aria-label": "Rank", onchange: draw }, [...byDevice.keys()].map((name) => el("option", { value: name }, name)));
  function draw() {
    holder.replaceChildren(bars(byDevice.get(choice.value).map((row) => breakdown(`Step ${row.step}`, row))));
  }
  if (byDevice.size) draw();
  section("breakdown", "Where the time went",
    devices.length > 0 && [
      legend(PARTS.map(([, colour, name]) => [colour, name])),
      el("h3", {}, "By rank"),
      bars(devices.map((row) => breakdown(deviceName(row), row))),
    ],
    byDevice.size > 0 && [el("h3", {}, "By step"), byDevice.size > 1 && el("div", { class: "controls" }, choice), holder]);
}

function timelineSection() {
  const timeline = new Timeline(data.timelines, captureName);
  const merged = timeline.lanes.some((lane) => lane.count?.some((count) => count > 1));
  const clocks = data.shared_clock ? " Each rank is on its own host's clock." : " Each capture starts at zero.";
  section("timeline", "Timeline",
    soft("Drag to pan. Double-click, or hold Ctrl and scroll, to zoom." + (data.timelines.length > 1 ? clocks : "") +
      (merged ? " Short events are merged to keep the page small; a report with --step or --time has each one." : "")),
    timeline.controls(), timeline.canvas,
    legend([["compute", "Compute"], ["communication", "Communication"], ["memory", "Copies"], ["host", "Host operators"]]));
}

function rooflineSection() {
  const points = data.ops.shapes.filter((row) => row.tflops > 0 && row.bytes > 0 && row.percent >= 0.05);
  if (!points.length) return section("roofline", "Roofline", soft("No operator has known FLOPs and bytes. The notes say why."));
  const peak = data.ops.peaks.length === 1 ? data.ops.peaks[0] : null;
  const families = [...new Set(points.map((row) => row.family))];
  section("roofline", "Roofline",
    soft("One circle for each operator and shape; its area is its time. The farther below the roof, the more there is to gain. " +
      (peak?.gbps ? `Peaks: ${peak.source}.` : "No single set of peaks is known, so no roof is drawn; --peak gives one.")),
    roofline(points, peak), legend(families.map((family) => [FAMILY_COLOURS[family], family])));
}

header();
findings();
timeBreakdown();
timelineSection();
rooflineSection();
tableSection("kernels", "Kernels", data.kernels.kernels, [
  ["name", "Kernel"], ["type", "Type"], CALLS, ["total_us", "Time", time], SHARE,
  ["mean_us", "Mean", time], ["min_us", "Least", time], ["max_us", "Most", time],
]);
tableSection("operators", "Operators", data.ops.shapes, [
  ["operator", "Operator"], ["shapes", "Shapes"], CALLS, TIME, SHARE, ["tflops", "TFLOP/s", figure],
  ["gbps", "GB/s", figure], ["roofline_percent", "Of roofline", share], ["saving_us", "Could save", time],
], "“Could save” is an estimate: the time above the roofline's limit.");
tableSection("modules", "Modules", data.ops.modules, [
  ["module", "Module"], TIME, ["self_us", "Own", time], ["backward_us", "Backward", time],
]);
tableSection("collectives", "Collectives", data.collectives.collectives, [
  ["collective", "Collective"], ["ranks", "Ranks", whole], ["bytes", "Bytes", whole], CALLS, TIME,
  ["wait_us", "Waiting", time], ["transfer_us", "Transfer", time], ["bus_gbps", "Bus GB/s", figure],
]);
tableSection("underfilled", "Kernels that underfill the device", data.ops.underfilled, [
  ["kernel", "Kernel"], ["reason", "Why"], CALLS, TIME, ["threads", "Threads", whole], ["registers", "Registers", whole],
]);
notesSection();
