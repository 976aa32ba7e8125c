// The error through the model, in the order of execution.

const [LINE_REACH, MARK_REACH] = [3, 8]; // How near, in pixels, a pointer is on the flag's line or a failure.

/** `stepChosen` is told when the reader chooses a step here. */
function showCourses(section, data, open, stepChosen) {
  const steps = [...new Set(data.courses.map((course) => course.step))];
  const select = html("select", { "aria-label": "Step of the plots" });
  options(select, steps.map((step) => [step, `step ${step}`])).hidden = steps.length < 2;
  select.onchange = () => stepChosen(select.value);
  const present = STATUSES.filter((s) => s in SHAPES && data.tensors.some((t) => t.status === s));
  const key = legend([swatch("band"), "allowed"], ...present.reverse().map((s) => [mark(s), s, data.meanings[s]]));
  const body = html("div");
  const title = html("h2", {}, "Relative error, in order of execution");
  section.append(html("div", { class: "heading" }, title, key, select), body);
  section.hidden = !steps.length;

  let plots = [];
  let [shown, chosen] = [null, null];
  function choose(tensor) {
    chosen = tensor;
    plots.forEach((each) => each.choose(tensor));
  }
  function showStep(wanted) {
    const step = steps.includes(wanted) ? wanted : shown ?? steps[0];
    if (step === shown) return;
    select.value = shown = step;
    const courses = data.courses.filter((course) => course.step === step);
    plots = courses.map((course) => coursePlot(course, data, open, courses.length));
    body.replaceChildren(...plots.flatMap((each, n) => [html("h3", {}, courses[n].title), each.element]));
    choose(chosen);
  }
  return { choose, showStep };
}

function coursePlot(course, data, open, siblings) {
  const tensors = course.tensors.map((number) => data.tensors[number]);
  const isFlat = tensors.every((tensor) => tensor.error === 0 && tensor.status === "pass");
  const isAside = data.first && tensors.every((tensor) => tensor.status === "pass");
  const height = isFlat ? 84 : isAside ? 124 : siblings > 1 ? 200 : 250;
  const ring = svg("circle", { class: "ring", r: 8, visibility: "hidden" });
  const first = tensors.indexOf(data.first);
  let places = [];
  let current = -1;

  const element = plot(`${course.title}: the error of each tensor`, height, (width) => {
    const [left, right, floor] = [44, width - 8, height - 22];
    const hasZeros = tensors.some((tensor) => tensor.error === 0);
    const hasBroken = tensors.some((tensor) => tensor.error === null);
    const [top, bottom] = [16 + (hasBroken ? RAIL : 0), floor - (hasZeros ? RAIL : 0)];
    const x = linear(-0.5, tensors.length - 0.5, left, right);
    const y = logarithmic(course.decades, bottom, top);
    const level = (error) => (error === null ? top - RAIL + 4 : error ? y(error) : floor - 4);
    places = tensors.map((tensor, n) => [x(n), level(tensor.error)]);
    const radius = clamp((right - left) / tensors.length, 1.6, 3);
    moveRing(current);
    return [
      decadeTicks(course.decades, isFlat ? 1 : isAside ? 2 : 6).map((tick) => gridLine(y(tick), left, right, scientific(tick, 0))),
      hasZeros && gridLine(level(0), left, right, "exact"),
      hasBroken && gridLine(level(null), left, right, "n/a"),
      allowance(tensors, x, y, floor),
      blockLabels(tensors, x, floor),
      first >= 0 && flag(x(first), floor, width),
      Object.keys(SHAPES).map((s) => marks(s, places.filter((_, n) => tensors[n].status === s), radius)),
      ring,
    ];
  });

  function moveRing(place) {
    current = place;
    const [cx, cy] = places[place] ?? [0, 0];
    filled(ring, { cx, cy, visibility: places[place] ? "visible" : "hidden" }, []);
  }

  /** What is drawn on top wins over a nearer point beneath it: the flag, and then any failure. */
  function pointedAt(event) {
    const [x, y] = pointerIn(element, event);
    const isOnMark = (n) => Math.hypot(places[n][0] - x, places[n][1] - y) <= MARK_REACH;
    const distances = places.map(([px, py]) => (px - x) ** 2 + (py - y) ** 2 / 4);
    const nearest = (numbers) => numbers.reduce((best, n) => (distances[n] < distances[best] ? n : best));
    if (first >= 0 && (event.target.matches(".flag") || Math.abs(places[first][0] - x) <= LINE_REACH)) return first;
    const all = [...places.keys()];
    const failures = all.filter((n) => tensors[n].status === "fail" && isOnMark(n));
    return nearest(failures.length ? failures : all);
  }

  const tell = tooltip(element);
  const describe = (n) => tell(`${tensors[n].title}\n${describeError(tensors[n])}`, ...places[n]);
  element.tabIndex = 0;
  element.onpointermove = (event) => describe(pointedAt(event));
  // A click's own place is rounded to whole pixels, in which a dense plot has several points.
  let pressed = null;
  element.onpointerdown = (event) => (pressed = pointedAt(event));
  element.onclick = () => pressed !== null && open(tensors[pressed]);
  element.onkeydown = (event) => {
    const target = { ArrowLeft: current - 1, ArrowRight: current + 1, Home: 0, End: Infinity }[event.key];
    if (target !== undefined) {
      event.preventDefault();
      moveRing(clamp(target, 0, tensors.length - 1));
      describe(current);
    } else if (event.key === "Enter" && current >= 0) open(tensors[current]);
  };
  return { element, choose: (tensor) => moveRing(tensors.indexOf(tensor)) };
}

/** The band of allowed errors. It breaks off where a tensor was judged in another way. */
function allowance(tensors, x, y, floor) {
  const runs = [];
  tensors.forEach(({ allowed }, n) => {
    if (!allowed) return;
    if (!tensors[n - 1]?.allowed) runs.push({ start: x(n - 0.5), steps: [] });
    const { steps } = runs.at(-1);
    const step = { level: Math.round(y(allowed)), end: x(n + 0.5), column: Math.round(x(n)) };
    const last = steps.at(-1);
    if (last?.level === step.level || last?.column === step.column) last.end = step.end;
    else steps.push(step);
  });
  const edge = ({ steps }) => steps.map(({ level, end }) => `V${level}H${end}`).join("");
  return [
    svg("path", { class: "band", d: runs.map((run) => `M${run.start} ${floor}${edge(run)}V${floor}z`).join("") }),
    svg("path", { class: "limit", d: runs.map((run) => `M${run.start} ${run.steps[0].level}${edge(run)}`).join("") }),
  ];
}

/** Names the blocks, such as layers.3, along the bottom: as many as fit. */
function blockLabels(tensors, x, floor) {
  const labels = [];
  let [previous, free] = [null, -Infinity];
  tensors.forEach(({ name }, n) => {
    const block = name.match(/[^./]*[./]\d+(?=[./:]|$)/)?.[0] ?? name.split(":")[0].match(/[^./]*([./](weight|bias))?$/)[0];
    const [start, room] = [x(n - 0.5), 6 * block.length + 12];
    const isShort = !/\d$/.test(block) && tensors.length > 24;
    if (block !== previous && !isShort && start >= free && start + room < x(tensors.length) + 16) {
      labels.push(
        svg("line", { class: "rule", x1: start, x2: start, y1: floor, y2: floor + 16 }),
        svg("text", { x: start + 4, y: floor + 15 }, block),
      );
      free = start + room;
    }
    previous = block;
  });
  return labels;
}
