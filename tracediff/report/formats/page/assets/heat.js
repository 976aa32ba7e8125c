// Heat maps of the error. The levels are those of heat.py.

const [LEVELS, MASKED, NOT_FINITE] = [32, 32, 33];
const painters = new WeakMap();

function heatMap({ picture, strips, low, high }, height) {
  const [panels, rows, columns] = picture.rulers;
  const element = html("div", { class: "heat" });
  const tell = tooltip(element);
  const size = (level) => low * (high / low) ** (level / (LEVELS - 1));
  const meaning = (level) => (
    { 0: `error ${scientific(low)} or less`, [MASKED]: "masked", [NOT_FINITE]: "NaN or infinite" }[level]
    ?? `error about ${scientific(size(level))}`
  );

  function cells(levels, down, across, context) {
    const canvas = painted(levels, across.cells, down.cells);
    canvas.onpointermove = (event) => {
      const [x, y] = pointerIn(canvas, event);
      const row = clamp(Math.floor((y / canvas.clientHeight) * down.cells), 0, down.cells - 1);
      const column = clamp(Math.floor((x / canvas.clientWidth) * across.cells), 0, across.cells - 1);
      const place = [context, cellName(down, row), cellName(across, column)].filter(Boolean).join(", ");
      tell(`${place}\n${meaning(levelAt(levels, row * across.cells + column))}`, ...pointerIn(element, event));
    };
    return canvas;
  }

  const isImage = rows.name.startsWith("image");
  const perRow = panels.cells <= 4 ? panels.cells : Math.ceil(panels.cells / Math.ceil(panels.cells / (isImage ? 6 : 4)));
  const lines = Math.ceil(panels.cells / perRow);
  const tall = rows.length > 1 ? Math.max(height / lines - (panels.cells > 1 ? 16 : 0), 48) : 36;
  const area = rows.cells * columns.cells;
  const grid = html("div", { class: "panels" });
  grid.style.gridTemplateColumns = `repeat(${perRow}, minmax(0, ${isImage ? `${(tall * columns.length) / rows.length + 20}px` : "1fr"}))`;
  for (let n = 0; n < panels.cells; n++) {
    const name = cellName(panels, n);
    const canvas = cells(picture.levels.slice(n * area, (n + 1) * area), rows, columns, name);
    if (isImage) canvas.style.aspectRatio = columns.length / rows.length;
    else canvas.style.height = `${tall}px`;
    const [isLeft, isLast] = [n % perRow === 0, n + perRow >= panels.cells];
    const label = perRow > 4 ? name.replace(`${panels.name} `, "") : name;
    const down = ends(rows, "y");
    down.style.visibility = isLeft ? "" : "hidden";
    grid.append(html("div", { class: "panel" }, label && html("span", { class: "name" }, label), down, canvas, isLast && ends(columns, "x")));
  }

  const across = perRow > 4 ? `${columns.name}; panels by ${panels.name}` : columns.name;
  const everything = [picture, ...strips].map(({ levels }) => levels).join("");
  const has = (level) => everything.includes(String.fromCharCode(48 + level));
  element.append(
    html("div", { class: "frame" },
      html("span", { class: "upright" }, rows.name), grid, html("span", { class: "across" }, across)),
    ...strips.map(({ rulers: [ruler], levels }) => (
      html("div", { class: "strip" }, `${ruler.name} 0`, cells(levels, { cells: 1, length: 1 }, ruler), ruler.length - 1)
    )),
    html("div", { class: "key" },
      html("span", {}, "absolute error:"),
      html("span", { class: "scale" }, `${scientific(low, 0)} or less`, html("i", { class: "ramp" }), scientific(high)),
      has(MASKED) && html("span", {}, swatch("masked"), "masked"),
      has(NOT_FINITE) && html("span", {}, swatch("not-finite"), "NaN or infinite")),
  );
  return element;
}

function levelAt(levels, place) {
  return levels.charCodeAt(place) - 48;
}

function ends({ length }, direction) {
  const labels = length > 1 ? [0, length - 1] : [];
  return html("div", { class: `ends ${direction}` }, labels.map((index) => html("span", {}, index)));
}

function cellName({ name, length, cells }, cell) {
  if (length === 1) return "";
  const [first, next] = [cell, cell + 1].map((edge) => Math.ceil((edge * length) / cells));
  return `${name} ${first}${next - first > 1 ? `–${next - 1}` : ""}`;
}

function painted(levels, width, height) {
  const canvas = html("canvas", { width, height, role: "img", "aria-label": "Heat map of the error" });
  const paint = () => {
    const image = new ImageData(width, height);
    const colours = palette();
    for (let n = 0; n < levels.length; n++) image.data.set(colours[levelAt(levels, n)], 4 * n);
    canvas.getContext("2d").putImageData(image, 0, 0);
  };
  painters.set(canvas, paint);
  paint();
  return canvas;
}

let cachedPalette = null;

/** A canvas cannot use the style sheet's colours, so they are read from it. */
function palette() {
  if (cachedPalette) return cachedPalette;
  const probe = document.body.appendChild(html("i"));
  const read = (name) => {
    probe.style.color = `var(--${name})`;
    return [...getComputedStyle(probe).color.match(/\d+/g).slice(0, 3).map(Number), 255];
  };
  const stops = [0, 1, 2, 3, 4].map((n) => read(`heat-${n}`));
  const ramp = Array.from({ length: LEVELS }, (_, level) => {
    const place = (level / (LEVELS - 1)) * (stops.length - 1);
    const [from, to] = [stops[Math.floor(place)], stops[Math.ceil(place)]];
    return from.map((value, channel) => value + (to[channel] - value) * (place % 1));
  });
  cachedPalette = [...ramp, read("masked"), read("not-finite")];
  probe.remove();
  return cachedPalette;
}

function repaint() {
  cachedPalette = null;
  for (const canvas of document.querySelectorAll("canvas")) painters.get(canvas)();
}
