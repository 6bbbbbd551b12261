// The bar charts: time by phase for each rank and step, the step by line, and goodput.

const FIRST_LINES = 8;
const STATE_COLOURS = {
  arithmetic: "forward_ms", "moving memory": "backward_ms", "small operators": "optimizer_ms", Python: "python",
  compiling: "compiling", "garbage collection": "gc_ms", "sleep or I/O": "sleep", "waiting for input": "input_ms",
  "waiting for a thread": "thread", "waiting for the GIL": "gil", "waiting for a rank": "communication_ms",
  "waiting for the device": "device_wait_ms", "waiting for a core": "core",
  kernels: "forward_ms", collectives: "communication_ms", copies: "backward_ms", "idle in Python": "python",
  "idle in start-up": "compiling", "idle in the allocator": "sleep", "idle in a copy call": "thread",
  "idle in a synchronisation": "device_wait_ms", "idle in garbage collection": "gc_ms", "idle for input": "input_ms",
  "idle in a CPU operator": "gil", "idle between launches": "optimizer_ms",
};
const ACTIVITY_COLOURS = {
  training: "optimizer_ms", input: "input_ms", evaluation: "forward_ms", checkpoint: "communication_ms",
  logging: "device_wait_ms", compilation: "compiling",
};
const stepLength = (phases) => sum(Object.values(phases));

function segments(phases, colourOf = (key) => key) {
  const whole = stepLength(phases);
  return Object.entries(phases)
    .filter(([, ms]) => ms > 0)
    .map(([key, ms]) => element("div", { style: { flex: `${(100 * ms) / whole} 0 0`, background: `var(--${colourOf(key)})` } }));
}

function describePhases(title, phases, names) {
  const whole = stepLength(phases);
  const lines = Object.entries(phases)
    .filter(([, ms]) => ms > 0)
    .map(([key, ms]) => `${names[key]}: ${time(ms * 1e3)} (${percent(ms / whole)})`);
  return [`${title}: ${time(whole * 1e3)}`, ...lines].join("\n");
}

/** Adds a row to a `.bars` grid, and returns its bar. */
function addBar(grid, label, parts, share, figure, className = "") {
  const bar = element("div", { className: "bar", style: { width: `${100 * share}%` } }, ...parts);
  grid.append(element("div", { className }, ...label), element("div", {}, bar), element("div", {}, figure));
  return bar;
}

function drawRanks({ summary, phases: names }) {
  const ranks = summary.ranks.filter((rank) => rank.phases && stepLength(rank.phases) > 0);
  $("#ranks").hidden = !ranks.length;
  if (!ranks.length) return;
  const what = ranks.some((rank) => rank.steps.length) ? "a step" : "the time";
  $("#ranks h2").textContent = `Where ${what} goes`;
  const used = Object.keys(names).filter((key) => ranks.some((rank) => rank.phases[key] > 0));

  if (summary.ranks.length === 1) {
    const [{ phases }] = ranks;
    const longest = largest(Object.values(phases));
    for (const key of used) {
      const figure = `${time(phases[key] * 1e3)} · ${percent(phases[key] / stepLength(phases))}`;
      addBar($("#rank-bars"), [names[key]], segments({ [key]: phases[key] }), phases[key] / longest, figure);
    }
    $("#legend").hidden = true;
    return;
  }
  $("#rank-bars").classList.toggle("few", ranks.length < 4);
  const longest = largest(ranks.map((rank) => stepLength(rank.phases)));
  for (const { label, rank, phases } of ranks) {
    const blamed = rank !== null && rank === summary.verdict.rank ? "blamed" : "";
    const length = stepLength(phases);
    const bar = addBar($("#rank-bars"), [label], segments(phases), length / longest, time(length * 1e3), blamed);
    const ariaLabel = describePhases(label, phases, names);
    Object.assign(withTip(bar, ariaLabel), { role: "img", ariaLabel });
  }
  $("#legend").append(...used.map((key) => swatch(key, names[key])));
}

function drawLines(report, timeline, limit = FIRST_LINES) {
  const { lines, ranks } = report.summary;
  const whole = sum(lines.map((line) => line.step_ms));
  $("#lines").hidden = !whole;
  if (!whole) return;
  $("#lines h2").textContent = ranks.some((rank) => rank.steps.length) ? "The step by line" : "The time by line";
  const colourOf = (state) => STATE_COLOURS[state] ?? "other_ms";
  const shown = lines.slice(0, limit);
  $("#line-bars").replaceChildren();
  for (const { where, step_ms: ms, states } of shown) {
    const moment = report.moments.get(where);
    const name = element("code", { title: where ?? "" }, shortPlace(where ?? "(not sampled)"));
    const label = moment ? link(() => timeline.showMoment(moment), name) : name;
    const figure = `${time(ms * 1e3)} · ${percent(ms / whole)}`;
    const bar = addBar($("#line-bars"), [label], segments(states, colourOf), ms / lines[0].step_ms, figure);
    const ariaLabel = Object.entries(states).map(([state, part]) => `${state}: ${time(part * 1e3)}`).join("\n");
    Object.assign(withTip(bar, ariaLabel), { role: "img", ariaLabel });
  }
  const seen = shown.flatMap(({ states }) => Object.keys(states).filter((state) => states[state] > whole / 500));
  $("#line-legend").replaceChildren(...[...new Set(seen)].map((state) => swatch(colourOf(state), state)));
  Object.assign($("#more-lines"), {
    hidden: lines.length <= limit,
    textContent: `Show all ${count(lines.length)} lines`,
    onclick() {
      drawLines(report, timeline, lines.length);
      focusOn($("#line-bars").children[3 * limit]);
    },
  });
}

function drawGoodput({ summary, histories }, firstRank) {
  const usable = (rank) => histories[rank].goodput.wall_s > 0 && histories[rank].goodput.activities.some(({ kind }) => kind !== "startup");
  fillSelect($("#goodput-rank"), summary.ranks, firstRank, (rank) => {
    const { wall_s: wall, activities } = histories[rank].goodput;
    const training = sum(activities.filter(({ kind }) => kind === "training").map(({ seconds }) => seconds));
    $("#goodput-share").replaceChildren("Before the capture, it trained for ", element("b", {}, percent(training / wall)), ` of the ${seconds(wall)} since its agent started.`);
    $("#goodput-bars").replaceChildren();
    const longest = largest(activities.map((activity) => activity.seconds));
    for (const { kind, where, seconds: length } of activities.filter((activity) => activity.seconds > wall / 1000)) {
      const label = [kind, ...(where ? [" ", element("code", { title: where }, shortPlace(where))] : [])];
      const parts = segments({ [ACTIVITY_COLOURS[kind] ?? "other_ms"]: 1 });
      addBar($("#goodput-bars"), label, parts, length / longest, `${seconds(length)} · ${percent(length / wall)}`);
    }
  }, usable);
  $("#goodput").hidden = !$("#goodput-rank").length;
}
