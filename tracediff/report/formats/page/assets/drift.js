// How two training runs move apart, step by step.

function showDrift(section, { drift, first }) {
  if (drift.length < 2) return;
  const series = (key) => drift.filter((row) => row[key] !== null).map((row) => [row.step, row[key]]);
  const steps = [drift[0].step, drift.at(-1).step];
  const figures = [
    curves("Loss", steps, first, lossScale, [
      { name: "reference", tone: "pass", points: series("reference_loss") },
      { name: "candidate", tone: "fail", points: series("candidate_loss") },
    ]),
    curves("Relative drift", steps, first, driftScale, [
      { name: "loss", tone: "inconclusive", points: series("loss_error") },
      { name: "parameters", tone: "inherited", points: series("parameter_error") },
    ]),
  ];
  section.append(html("div", { class: "pair" }, figures));
  section.hidden = false;
}

function extent(values) {
  return [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];
}

function lossScale(values, bottom, top) {
  const [low, high] = extent(values);
  return { y: linear(low, high, bottom, top), ticks: roundTicks(low, high, 5).map((t) => [t, short(t, 5)]) };
}

function driftScale(values, bottom, top) {
  const positive = values.filter((value) => value > 0);
  if (!positive.length) return { y: () => bottom, ticks: [[0, "exact"]] };
  const [low, high] = extent(positive).map(Math.log10);
  const decades = [Math.floor(low), Math.floor(high) + 1];
  const hasZeros = positive.length < values.length;
  const y = logarithmic(decades, bottom - (hasZeros ? RAIL : 0), top);
  const ticks = decadeTicks(decades, 4).map((tick) => [tick, scientific(tick, 0)]);
  return { y: (value) => (value ? y(value) : bottom), ticks: hasZeros ? [...ticks, [0, "exact"]] : ticks };
}

function curves(title, steps, first, scaleOf, allSeries) {
  const shown = allSeries.filter(({ points }) => points.length);
  if (!shown.length) return null;
  const [height, top, bottom, left] = [180, 18, 152, 52];
  const figure = plot(`${title} by step`, height, (width) => {
    const x = linear(...steps, left + 12, width - 24);
    const { y, ticks } = scaleOf(shown.flatMap(({ points }) => points.map(([, value]) => value)), bottom, top);
    return [
      ticks.map(([tick, label]) => gridLine(y(tick), left, width - 8, label)),
      roundTicks(...steps, Math.floor(width / 90), 1).map((step) => (
        svg("text", { x: x(step), y: height - 6, "text-anchor": "middle" }, `step ${step}`)
      )),
      first && flag(x(clamp(first.step, ...steps)), bottom, width),
      shown.map(({ tone, points }, n) => {
        const places = points.map(([step, value]) => [x(step), y(value)]);
        const curve = svg("path", { class: `curve ${tone} ${n ? "dashed" : ""}`, d: `M${places.join("L")}` });
        return [curve, places.length <= 40 && marks(tone, places, tone === "fail" ? 1 : 3)];
      }),
    ];
  });
  const key = legend(...shown.map(({ name, tone }) => [mark(tone), name]));
  return html("figure", {}, html("div", { class: "heading" }, html("h2", {}, title), key), figure);
}
