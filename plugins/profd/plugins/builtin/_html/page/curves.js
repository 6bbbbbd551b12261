// Line charts: what all of them share, and those of memory.

const CURVE_COLOURS = ["accent", "input_ms", "optimizer_ms", "communication_ms"];
const ago = (x) => (x > -0.001 ? "now" : `${seconds(-x)} before`);
const byteUnit = (size) => 1024 ** Math.floor(Math.log(size || 1) / Math.log(1024));

function svgElement(tag, attributes) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

/** It fills its chart. Both of its coordinates run from 0 to 100. */
const plotArea = () => svgElement("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" });

/**
 * A chart made of `parts`, and the line below it in which the pointer and the arrow keys read it.
 * `describe` words the values at a share of its width. An arrow key goes to the `next` such share.
 */
function readableChart({ title, parts, ends, overview, describe, next = (share, by) => share + by / 50 }) {
  const cursor = element("div", { className: "cursor", hidden: true });
  const axis = element("div", { className: "ends" }, ...ends.map((text) => element("span", {}, text)));
  const ariaLabel = `${title}. The arrow keys read its values.`;
  const chart = element("div", { className: "chart", tabIndex: 0, role: "application", ariaLabel }, ...parts, cursor, axis);
  const reading = element("p", { className: "reading", role: "status" }, overview);
  let position = 1;
  function read(share) {
    position = clamp(share, 0, 1);
    reading.textContent = describe(position);
    cursor.hidden = false;
    cursor.style.left = `${100 * position}%`;
  }
  chart.onpointermove = chart.onpointerdown = (event) => read((event.clientX - chart.getBoundingClientRect().left) / chart.clientWidth);
  onKeys(chart, {
    ArrowLeft: () => read(next(position, -1)),
    ArrowRight: () => read(next(position, 1)),
    PageUp: () => read(position - 0.1),
    PageDown: () => read(position + 0.1),
    Home: () => read(0),
    End: () => read(1),
  });
  return [chart, reading];
}

/** Draws a chart up to `usual`, with a button for the rest. `draw` returns the value at the chart's top. */
function offerWholeScale(usual, longest, draw) {
  const button = $("#whole-scale");
  button.hidden = draw(usual) >= longest;
  button.onclick = () => {
    const isWhole = button.ariaPressed !== "true";
    button.ariaPressed = isWhole;
    button.classList.toggle("primary", isWhole);
    draw(isWhole ? longest : usual);
  };
}

/** Each curve has a `name`, rising `x`, and `y` in bytes. */
function memoryChart(title, curves, formatX, limit = 0) {
  const from = Math.min(...curves.map(({ x }) => x[0]));
  const width = Math.max(...curves.map(({ x }) => x.at(-1))) - from || 1;
  const peak = largest(curves.flatMap(({ y }) => y));
  const shownLimit = limit && limit < 2 * peak ? limit : 0;
  const maximum = Math.max(peak, shownLimit);
  const [lines, top] = gridLines(maximum, bytes, { unit: byteUnit(maximum) });
  const colourOf = (at) => CURVE_COLOURS[at % CURVE_COLOURS.length];
  const svg = plotArea();
  curves.forEach(({ x, y }, at) => {
    const points = x.map((each, point) => `${(100 * (each - from)) / width},${100 - (100 * y[point]) / top}`).join(" ");
    svg.append(svgElement("polyline", { points, stroke: `var(--${colourOf(at)})` }));
  });
  if (shownLimit) lines.push(element("div", { className: "rule limit", style: { bottom: `${(100 * limit) / top}%` } }));

  const course = curves.map(({ name, y }) => `${name}: ${bytes(y[0])} to ${bytes(y.at(-1))}, at most ${bytes(largest(y))}`);
  function describe(share) {
    const moment = from + share * width;
    const values = curves.map(({ name, x, y }) => `${name}: ${bytes(y[Math.max(x.findLastIndex((each) => each <= moment + width / 1e6), 0)])}`);
    return [formatX(moment), ...values].join(" · ");
  }
  const ends = [formatX(from), formatX(from + width)];
  const [chart, reading] = readableChart({ title, parts: [...lines, svg], ends, overview: course.join(" · "), describe });
  const keys = curves.map(({ name }, at) => swatch(colourOf(at), name));
  if (limit) keys.push(swatch("bad", `its limit, ${bytes(limit)}`));
  return element("div", {}, element("h3", {}, title), chart, element("div", { className: "legend" }, ...keys), reading);
}

function drawMemory({ summary, histories }, firstRank) {
  const usable = (rank) => histories[rank].memory.length + histories[rank].tensors.length > 0;
  fillSelect($("#memory-rank"), summary.ranks, firstRank, (rank) => {
    const { memory, tensors } = histories[rank];
    const box = $("#memory-curves");
    box.replaceChildren();
    if (memory.length) box.append(memoryChart("Before the capture", memory, (x) => (x > -0.5 ? "the capture" : ago(x))));
    if (tensors.length) box.append(memoryChart("Tensors during the capture", tensors, (x) => time(Math.max(x, 0))));
    for (const { device, peak_bytes: peak, sites } of summary.ranks[rank].memory.filter((each) => each.sites.some(({ where }) => where))) {
      const grid = element("div", { className: "bars" });
      box.append(element("div", {}, element("h3", {}, `What had allocated the peak of ${bytes(peak)} on ${device}`), grid));
      for (const { where, bytes: size } of sites.slice(0, FIRST_LINES)) {
        const label = element("code", { title: where }, shortPlace(where || "(no line)"));
        addBar(grid, [label], segments({ forward_ms: 1 }), size / sites[0].bytes, bytes(size));
      }
    }
  }, usable);
  $("#memory").hidden = !$("#memory-rank").length;
}
