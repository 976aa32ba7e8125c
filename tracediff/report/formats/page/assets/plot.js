// Axes and marks that the plots share.

const RAIL = 16; // The room for errors that a log scale cannot hold: zero, and no figure at all.

/** A plot that `draw` fills with SVG elements, again whenever its width changes. */
function plot(label, height, draw) {
  const canvas = svg("svg", { height, role: "img", "aria-label": label });
  const element = html("div", { class: "plot" }, canvas);
  let drawn = 0;
  new ResizeObserver(() => {
    const width = element.clientWidth;
    if (width && width !== drawn) canvas.replaceChildren(...draw((drawn = width)).flat(2).filter(Boolean));
  }).observe(element);
  return element;
}

function linear(low, high, from, to) {
  return (value) => from + (high > low ? (value - low) / (high - low) : 0.5) * (to - from);
}

function logarithmic([low, high], from, to) {
  const scale = linear(low, high, from, to);
  return (value) => scale(clamp(Math.log10(value), low, high));
}

function decadeTicks([low, high], most) {
  const stride = Math.ceil((high - low) / most);
  const ticks = [];
  for (let power = high; power >= low; power -= stride) ticks.push(Number(`1e${power}`));
  return ticks;
}

function roundTicks(low, high, most, finest = 0) {
  if (!(high > low)) return [low];
  const rough = Math.max((high - low) / most, finest);
  const unit = 10 ** Math.floor(Math.log10(rough));
  const stride = unit * [1, 2, 5, 10].find((multiple) => unit * multiple >= rough);
  const first = Math.ceil(low / stride);
  const count = Math.floor(high / stride) - first + 1;
  return Array.from({ length: clamp(count, 0, most + 1) }, (_, n) => (first + n) * stride);
}

function gridLine(y, left, right, label) {
  return [
    svg("line", { class: "rule", x1: left, x2: right, y1: y, y2: y }),
    svg("text", { x: left - 6, y: y + 4, "text-anchor": "end" }, label),
  ];
}

/** The dashed line at the first divergence, labelled on the side that has more room. */
function flag(x, bottom, width) {
  const onLeft = x > width / 2;
  const place = { x: x + (onLeft ? -6 : 6), y: 9, "text-anchor": onLeft ? "end" : "start" };
  return [
    svg("line", { class: "first", x1: x, x2: x, y1: 0, y2: bottom }),
    svg("text", { class: "flag", ...place }, "first divergence"),
  ];
}

const circle = (x, y, r) => `M${x - r} ${y}a${r} ${r} 0 1 0 ${2 * r} 0a${r} ${r} 0 1 0 ${-2 * r} 0`;
const SHAPES = {
  pass: circle,
  inherited: (x, y, r) => `M${x} ${y - 1.3 * r}l${1.25 * r} ${2.3 * r}h${-2.5 * r}z`,
  excused: (x, y, r) => circle(x, y, r + 1),
  inconclusive: (x, y, r) => `M${x - r} ${y - r}h${2 * r}v${2 * r}h${-2 * r}z`,
  fail: (x, y, r) => `M${x} ${y - r - 3}l${r + 3} ${r + 3}l${-r - 3} ${r + 3}l${-r - 3} ${-r - 3}z`,
};

/** One path for all the marks of a status. Marks that would cover each other are drawn once. */
function marks(status, places, radius) {
  const distinct = new Map(places.map(([x, y]) => [Math.round(x / 1.5) * 4096 + Math.round(y / 1.5), [x, y]]));
  const shapes = [...distinct.values()].map(([x, y]) => SHAPES[status](x, y, radius));
  return svg("path", { class: `points ${status}`, d: shapes.join("") });
}
