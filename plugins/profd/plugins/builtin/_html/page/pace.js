// The charts of a history, over wall-clock time. Each run has a line, which is level within a bucket.

const MARKER_ROWS = 3;
const MARKER_WIDTH = 0.1; // as a share of the chart's width on a phone

/** In the reader's time zone. */
const clock = (unixTime, more = {}) => new Date(unixTime * 1e3).toLocaleString("en",
  { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23", ...more });
const zonedClock = (unixTime) => clock(unixTime, { timeZoneName: "short" });

const describeSpan = ({ start, end, text }) => `${seconds(end - start)} from ${clock(start)}: ${text || "A gap in the record."}`;

/** All charts share it. `shareOf` places a Unix time on it. */
function timeAxis({ runs, spans, changes }) {
  const times = [
    ...runs.flatMap(({ starts, ends }) => [starts[0], ends.at(-1)]),
    ...spans.flatMap(({ start, end }) => [start, end]),
    ...changes.map(({ at }) => at),
  ];
  const from = Math.min(...times);
  const width = Math.max(...times) - from || 1;
  return { from, width, shareOf: (moment) => (moment - from) / width };
}

/** A line breaks where steps are missing, and where `key` was not measured. */
function runLines(run, key, { shareOf }, top) {
  const stretches = [];
  run[key].forEach((value, at) => {
    if (value === null) return;
    if (!run.follows[at] || run[key][at - 1] === null) stretches.push([]);
    const y = 100 - 100 * Math.min(value / top, 1);
    stretches.at(-1).push(`${100 * shareOf(run.starts[at])},${y} ${100 * shareOf(run.ends[at])},${y}`);
  });
  return stretches.map((points) => svgElement("polyline", { points: points.join(" ") }));
}

function describeMoment({ runs, spans }, key, format, moment) {
  const holds = (start, end) => start <= moment + 1e-3 && moment - 1e-3 <= end;
  const found = runs
    .map((run) => ({ run, at: run.starts.findLastIndex((start, at) => holds(start, run.ends[at])) }))
    .filter(({ run, at }) => at >= 0 && run[key][at] !== null)
    .map(({ run, at }) => ({ label: run.label, steps: run.steps[at], value: run[key][at] }))
    .sort((a, b) => a.value - b.value);
  const parts = [];
  if (found.length) {
    const { label, steps: [first, last], value } = found.at(-1);
    parts.push(first === last ? `step ${count(first)}` : `steps ${count(first)} to ${count(last)}`);
    parts.push(found.length > 1 ? `${format(found[0].value)} to ${format(value)}, most in ${label}` : format(value));
  }
  parts.push(...spans.filter(({ start, end }) => holds(start, end)).map(describeSpan));
  return [clock(moment), ...(parts.length ? parts : ["not recorded"])].join(" · ");
}

/** The chart of each run's `key`, and its reading. `marks` makes more parts, given the value at its top. */
function timeChart(history, { title, key, format, maximum, unit, overview, marks = () => [] }) {
  const axis = timeAxis(history);
  const [grid, highestRule] = gridLines(maximum, format, { unit });
  const top = Math.max(highestRule, maximum);
  const left = (moment) => `${100 * axis.shareOf(moment)}%`;
  const bands = history.spans.map(({ kind, start, end }) =>
    element("div", { className: `span ${kind}`, style: { left: left(start), width: `${(100 * (end - start)) / axis.width}%` } }));
  const moments = history.changes.map((change) => element("div", { className: `moment ${toneOf(!change.is_slower)}`, style: { left: left(change.at) } }));
  const svg = plotArea();
  svg.append(...history.runs.flatMap((run) => runLines(run, key, axis, top)));
  svg.classList.toggle("many", history.runs.length > 4);
  return readableChart({
    title,
    overview,
    parts: [...bands, ...grid, ...moments, svg, ...marks(top, axis)],
    ends: [clock(axis.from), clock(axis.from + axis.width)],
    describe: (share) => describeMoment(history, key, format, axis.from + share * axis.width),
  });
}

/** Markers that are close together go in different rows, so that each can be hit. */
function changeMarkers(changes, { shareOf }, choose) {
  const rowEnds = Array(MARKER_ROWS).fill(-1);
  return changes.map((change, at) => {
    const share = shareOf(change.at);
    const free = rowEnds.findIndex((end) => share - end >= MARKER_WIDTH);
    const row = free < 0 ? rowEnds.indexOf(Math.min(...rowEnds)) : free;
    rowEnds[row] = share;
    const ariaLabel = `Change ${at + 1}, ${clock(change.at)}: ${change.pace}`;
    const style = { left: `${100 * share}%`, "--row": row };
    return withTip(element("button", { className: `marker ${toneOf(!change.is_slower)}`, ariaLabel, style, onclick: () => choose(at) }, String(at + 1)), ariaLabel);
  });
}

/** One arrow for each percent of the width in which a line leaves the chart. */
function arrowsAbove(runs, top, { shareOf }) {
  const places = runs.flatMap(({ step_ms: means, starts, ends }) =>
    means.flatMap((mean, at) => (mean > top ? [100 * shareOf((starts[at] + ends[at]) / 2)] : [])));
  const apart = new Map(places.map((place) => [Math.round(place), place]));
  return [...apart.values()].map((place) => element("div", { className: "above", ariaHidden: true, style: { left: `${place}%` } }, "▲"));
}

function drawPace(history, choose) {
  const { runs, changes, spans, usual_ms: usual } = history;
  const format = (ms) => time(ms * 1e3);
  const longest = largest(runs.flatMap((run) => run.step_ms));
  const overview = "Point at the chart, or use the arrow keys, to read a moment.";
  offerWholeScale(usual, longest, (maximum) => {
    let reach;
    const marks = (top, axis) => [...arrowsAbove(runs, (reach = top), axis), ...changeMarkers(changes, axis, choose)];
    const [chart, reading] = timeChart(history, { title: "The mean step", key: "step_ms", format, maximum, overview, marks });
    const rows = [...chart.querySelectorAll(".marker")].map(({ style }) => Number(style.getPropertyValue("--row")) + 1);
    chart.style.setProperty("--rows", largest(rows));
    const note = `▲ marks steps far longer than the rest, such as an evaluation. Their mean is up to ${format(longest)}.`;
    $("#pace-chart").replaceChildren(chart, reading, element("p", { className: "hint", hidden: longest <= reach }, note));
    return reach;
  });
  $("#spans").append(...spans.map((span) => element("li", {}, element("i", { className: `span ${span.kind}` }), ...prose(describeSpan(span)))));
  $("#pace").hidden = false;
}

function drawGauges(history) {
  const titles = { memory: "Resident memory", idle: "The device's idle share", input: "Waiting for input", core: "Waiting for a core" };
  for (const [key, title] of Object.entries(titles)) {
    const values = history.runs.flatMap((run) => run[key]).filter((value) => value !== null);
    if (!values.length) continue;
    const peak = largest(values);
    // A share's axis reaches at least 10%, so that noise looks small.
    const scale = key === "memory" ? { format: bytes, maximum: peak, unit: byteUnit(peak) } : { format: percent, maximum: Math.max(peak, 0.1) };
    const parts = timeChart(history, { title, key, overview: `At most ${scale.format(peak)}`, ...scale });
    $("#gauges").append(element("div", {}, element("h2", {}, title), ...parts));
    $("#gauges").hidden = false;
  }
}
