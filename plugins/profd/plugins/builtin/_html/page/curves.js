// Line charts of memory.

const CURVE_COLOURS = ["accent", "input_ms", "optimizer_ms", "communication_ms"];
const ago = (x) => (x > -0.001 ? "now" : `${seconds(-x)} before`);

function svgElement(tag, attributes) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

/** Each curve has a `name`, rising `x`, and `y` in bytes. The pointer and the arrow keys read them. */
function memoryChart(title, curves, formatX, limit = 0) {
  const from = Math.min(...curves.map(({ x }) => x[0]));
  const width = Math.max(...curves.map(({ x }) => x.at(-1))) - from || 1;
  const peak = largest(curves.flatMap(({ y }) => y));
  const shownLimit = limit && limit < 2 * peak ? limit : 0;
  const maximum = Math.max(peak, shownLimit);
  const [lines, top] = gridLines(maximum, bytes, 1024 ** Math.floor(Math.log(maximum || 1) / Math.log(1024)));
  const colourOf = (at) => CURVE_COLOURS[at % CURVE_COLOURS.length];
  const svg = svgElement("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" });
  curves.forEach(({ x, y }, at) => {
    const points = x.map((each, point) => `${(100 * (each - from)) / width},${100 - (100 * y[point]) / top}`).join(" ");
    svg.append(svgElement("polyline", { points, stroke: `var(--${colourOf(at)})` }));
  });
  if (shownLimit) lines.push(element("div", { className: "rule limit", style: { bottom: `${(100 * limit) / top}%` } }));

  const cursor = element("div", { className: "cursor", hidden: true });
  const ends = element("div", { className: "ends" }, element("span", {}, formatX(from)), element("span", {}, formatX(from + width)));
  const ariaLabel = `${title}. The arrow keys read its values.`;
  const chart = element("div", { className: "chart", tabIndex: 0, role: "application", ariaLabel }, ...lines, svg, cursor, ends);
  const course = curves.map(({ name, y }) => `${name}: ${bytes(y[0])} to ${bytes(y.at(-1))}, at most ${bytes(largest(y))}`);
  const reading = element("p", { className: "reading", role: "status" }, course.join(" · "));
  let position = 1;
  function read(share) {
    position = clamp(share, 0, 1);
    const moment = from + position * width;
    const values = curves.map(({ name, x, y }) => `${name}: ${bytes(y[Math.max(x.findLastIndex((each) => each <= moment + width / 1e6), 0)])}`);
    reading.textContent = [formatX(moment), ...values].join(" · ");
    cursor.hidden = false;
    cursor.style.left = `${100 * position}%`;
  }
  chart.onpointermove = chart.onpointerdown = (event) => read((event.clientX - chart.getBoundingClientRect().left) / chart.clientWidth);
  onKeys(chart, { ArrowLeft: () => read(position - 0.02), ArrowRight: () => read(position + 0.02), Home: () => read(0), End: () => read(1) });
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
