// Plots of a tensor's values.

/** Counts are on a log scale, so that a tail that one side lacks shows. */
function histogram({ low, high, sides: [reference, candidate] }) {
  const [height, floor] = [128, 110];
  const figure = plot("Histograms of both sides' values", height, (width) => {
    const x = linear(0, reference.length, 1, width - 1);
    const y = linear(0, Math.log1p(Math.max(...reference, ...candidate)), floor, 4);
    const outline = (counts) => `M1 ${floor}${counts.map((count, n) => `V${y(Math.log1p(count))}H${x(n + 1)}`).join("")}V${floor}`;
    return [
      svg("path", { class: "bars", d: outline(reference) }),
      svg("path", { class: "outline", d: outline(candidate) }),
      svg("text", { x: 0, y: height - 3 }, short(low)),
      svg("text", { x: width / 2, y: height - 3, "text-anchor": "middle" }, "value (log count)"),
      svg("text", { x: width, y: height - 3, "text-anchor": "end" }, short(high)),
    ];
  });
  const key = legend([swatch("reference"), "reference"], [swatch("candidate"), "candidate"]);
  return html("section", {}, html("div", { class: "heading" }, html("h3", {}, "Values"), key), figure);
}

/** A scale shows as a slope, an offset as a level line, and a clamp as a kink. */
function errorByValue({ low, high, largestError, density, sides }, height) {
  const columns = sides[0].length;
  const rows = density.length / columns;
  return plot("The signed error at each value of the reference", height, (width) => {
    const [left, top, floor] = [58, 4, height - 18];
    const [x, y] = [linear(0, columns, left, width), linear(0, rows, top, floor)];
    const cell = (n) => levelAt(density, n) > 0 && svg("rect", {
      class: "density",
      x: x(n % columns),
      y: y(Math.floor(n / columns)),
      width: x(1) - x(0),
      height: y(1) - y(0),
      opacity: 0.3 + (0.7 * levelAt(density, n)) / LEVELS,
    });
    return [
      gridLine(top, left, width, `+${short(largestError, 2)}`),
      gridLine(y(rows / 2), left, width, "0"),
      gridLine(floor, left, width, short(-largestError, 2)),
      Array.from(density, (_, n) => cell(n)),
      svg("text", { x: left, y: height - 3 }, short(low)),
      svg("text", { x: (left + width) / 2, y: height - 3, "text-anchor": "middle" }, "reference value"),
      svg("text", { x: width, y: height - 3, "text-anchor": "end" }, short(high)),
    ];
  });
}
