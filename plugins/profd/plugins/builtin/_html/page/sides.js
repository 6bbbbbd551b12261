// The chart of both sides of a comparison. A has dashes and hollow circles, and B a solid line and squares.
// A point stands for the steps `first` to `last`. Its `mean` is null if none of them has a finite value.

const SIDES = [{ letter: "A", className: "side-a" }, { letter: "B", className: "side-b" }];
const MAX_MARKED_POINTS = 40;

const finitePoints = ({ points }) => points.filter(({ mean }) => mean !== null);

/** The stretches of points that a line joins. */
function stretchesOf({ points }) {
  const found = [[]];
  for (const point of points) {
    if (point.mean === null) found.push([]);
    else found.at(-1).push(point);
  }
  return found.filter(({ length }) => length);
}

/** Adds a side's line and range to `svg`, and returns its marks. `height` is 1 at the chart's top. */
function drawSide(svg, side, height) {
  const { className, letter } = side;
  const vertex = (x, value) => `${100 * x},${100 - 100 * Math.min(height(value), 1)}`;
  const marks = [];
  for (const stretch of stretchesOf(side)) {
    const along = (key) => stretch.map((point) => vertex(point.x, point[key]));
    svg.prepend(svgElement("polygon", { class: className, points: [...along("high"), ...along("low").reverse()].join(" ") }));
    svg.append(svgElement("polyline", { class: className, points: along("mean").join(" ") }));
    const isMarked = side.points.length <= MAX_MARKED_POINTS || stretch.length === 1;
    for (const { x, mean, high } of stretch) {
      const left = `${100 * x}%`;
      if (height(high) > 1) marks.push(element("div", { className: `above ${className}`, ariaHidden: true, style: { left } }, letter === "A" ? "△" : "▲"));
      else if (isMarked) marks.push(element("div", { className: `point ${className}`, style: { left, bottom: `${100 * height(mean)}%` } }));
    }
  }
  return marks;
}

/** The labels go on opposite sides of their lines, so that equal means can both be read. */
function meanLines(sides, height) {
  const drawn = sides.filter(({ mean }) => height(mean) <= 1).sort((a, b) => b.mean - a.mean);
  return drawn.map(({ className, letter, mean }, at) =>
    element("div", { className: `mean ${className}${at ? " lower" : ""}`, style: { bottom: `${100 * height(mean)}%` } }, element("span", {}, `${letter} mean`)));
}

function sideKey({ className, letter, count: steps, mean, mean_text: text }, height) {
  const key = element("span", { className: `key ${className}` }, element("span", { className: `point ${className}` }));
  const facts = [steps ? plural(steps, "step") : "no steps"];
  if (text) facts.push(`mean ${text}${height(mean) > 1 ? " (above the chart)" : ""}`);
  return element("span", {}, key, element("b", {}, letter), ` ${facts.join(", ")}`);
}

/** What the drawing alone does not tell. */
function chartNotes({ first, group }, sides, format, height) {
  const notes = [];
  if (first === null) notes.push("The sides have other step numbers, so each begins at the left.");
  if (group > 1) notes.push(`A line is the mean of each ${count(group)} steps, and its shade their range.`);
  for (const side of sides) {
    const top = finitePoints(side).reduce((a, b) => (b.high > a.high ? b : a), { high: -Infinity });
    if (height(top.high) > 1) notes.push(`${side.letter} has ${plural(side.above, "step")} far longer than the rest, up to ${format(top.high)} at step ${top.highest}.`);
    if (side.not_finite) notes.push(`${side.letter} is not finite in ${plural(side.not_finite, "step")}, first at step ${side.first_not_finite}.`);
  }
  return notes.join(" ");
}

function describePoint({ letter, points }, share, format) {
  const { first, last, mean, high, highest } = points.reduce((a, b) => (Math.abs(b.x - share) < Math.abs(a.x - share) ? b : a));
  const steps = `${letter}, ${first === last ? `step ${first}` : `steps ${first} to ${last}`}`;
  if (mean === null) return `${steps}: not finite`;
  return first === last ? `${steps}: ${format(mean)}` : `${steps}: mean ${format(mean)}, at most ${format(high)} (step ${highest})`;
}

/** Draws `data` into a section, with an axis from `minimum` to `maximum`. Returns the value at its top. */
function drawBothSides(section, data, format, minimum, maximum) {
  const sides = data.sides.map((side, at) => ({ ...side, ...SIDES[at] }));
  const [lines, top, bottom] = gridLines(maximum, format, { minimum });
  // Rounding must not lift the highest value off the chart.
  const height = (value) => (value - bottom) / (Math.max(top, maximum) - bottom);
  const svg = plotArea();
  const marks = sides.flatMap((side) => drawSide(svg, side, height));
  svg.append(...svg.querySelectorAll("polyline.side-a")); // where the sides agree, B shows between A's dashes
  const stops = sides.flatMap(({ points }) => points.map(({ x }) => x)).sort((a, b) => a - b);
  const { first, width } = data;
  const [chart, reading] = readableChart({
    title: `${section.querySelector("h2").textContent} of A and B`,
    parts: [...lines, ...meanLines(sides, height), svg, ...marks],
    ends: first === null ? ["first step", `${plural(width, "step")} later`] : [`step ${first}`, `step ${first + width}`],
    overview: "Point at the chart, or use the arrow keys, to read a step.",
    describe: (share) => sides.filter(({ count: steps }) => steps).map((side) => describePoint(side, share, format)).join(" · "),
    next: (share, by) => (by > 0 ? stops.find((x) => x > share) : stops.findLast((x) => x < share)) ?? share,
  });
  const legend = element("div", { className: "legend" }, ...sides.map((side) => sideKey(side, height)));
  const notes = chartNotes(data, sides, format, height);
  section.lastElementChild.replaceChildren(chart, legend, element("p", { className: "hint", hidden: !notes }, notes), reading);
  section.hidden = false;
  return Math.max(top, maximum);
}

function drawBothSteps(steps) {
  const longest = largest(steps.sides.flatMap(finitePoints).map(({ high }) => high));
  // The axis makes room for a mean, unless a few steps have lifted it so far that the rest would be flat.
  const usual = largest([steps.usual, ...steps.sides.map(({ mean }) => mean).filter((mean) => mean < 3 * steps.usual)]);
  offerWholeScale(usual, longest, (maximum) => drawBothSides($("#both-steps"), steps, (ms) => time(ms * 1e3), 0, maximum));
}

function drawBothLosses(losses) {
  const values = losses.sides.flatMap(finitePoints).flatMap(({ low, high }) => [low, high]);
  const format = (value) => {
    const rounded = Number(value.toPrecision(5));
    return rounded && (Math.abs(rounded) >= 1e6 || Math.abs(rounded) < 1e-3) ? rounded.toExponential() : String(rounded);
  };
  const range = values.length ? [Math.min(...values), Math.max(...values)] : [0, 1];
  drawBothSides($("#both-losses"), losses, format, ...range);
}
