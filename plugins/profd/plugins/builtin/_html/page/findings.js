// The answer: a card for each finding, best first, or one for the verdict if there is none.

function sourceLines({ first, line, lines, note }) {
  const parts = note ? [element("p", { className: "hint" }, note)] : [];
  if (!lines) return parts;
  const indent = Math.min(...lines.filter((text) => text.trim()).map((text) => text.search(/\S/)));
  const rows = lines.map((text, at) => element("div", { className: first + at === line ? "marked" : "" },
    element("span", {}, String(first + at)), text.slice(indent)));
  return [element("pre", { className: "source" }, ...rows), ...parts];
}

/** The link to the finding's moment. One with no place in the trace leads to a step. */
function momentLink(found, moment, { summary }, firstRank, { timeline, steps }) {
  if (found.cause === "memory-growth" && !(moment && found.where)) return [link(() => reveal($("#memory")), "Show the memory curve")];
  const own = summary.ranks.findIndex(({ rank }) => rank !== null && rank === found.rank);
  const rank = own < 0 ? firstRank : own;
  const all = finishedSteps(summary.ranks[rank].steps);
  const isOneOfMany = own >= 0 && summary.ranks.length > 1;
  if (moment && (found.where || !isOneOfMany)) return [link(() => timeline.showMoment(moment), "Show it on the timeline")];
  if (isOneOfMany) return [link(() => timeline.showBesideOthers(rank, found.moment?.step), "Show it beside the other ranks")];
  if (all.length) return [link(() => steps.goTo(slowest(all).step, rank), "Show the slowest step on the timeline")];
  return $("#timeline").hidden ? [] : [link(() => timeline.showWholeRank(rank), "Show the timeline")];
}

/** What a finding or a verdict rests on, and its advice. */
function evidenceAndAdvice({ evidence, advice }, adviceProperties = {}, title = "What to try") {
  return [
    element("ul", {}, ...evidence.map((sentence) => element("li", {}, ...prose(sentence)))),
    element("dl", { hidden: !advice }, element("dt", {}, title), element("dd", adviceProperties, ...prose(advice))),
  ];
}

function drawFindings(report, firstRank, views) {
  const { findings, verdict, checked } = report.summary;
  (findings.length ? findings : [verdict]).forEach((found, at) => {
    const { moment, source } = report.places[at];
    const id = (name) => (at ? {} : { id: name });
    const whose = found.rank === null ? "" : ` · rank ${found.rank}`;
    const tags = [element("span", { className: "tag", ...id("kind") }, (at ? found.cause : verdict.kind) + whose)];
    if (!at && found.cause && found.cause !== verdict.kind) tags.push(element("span", { className: "tag" }, found.cause));
    if (findings.length > 1) tags.unshift(element("b", { className: "number" }, `Finding ${at + 1}`));
    if (found.saves_ms) tags.push(element("span", { className: "saves" }, `Saves about ${time(found.saves_ms * 1e3)} of the mean step`));
    const why = element("div", {},
      element("div", { className: "tags" }, ...tags),
      element(at ? "h2" : "h1", id("headline"), found.headline),
      ...evidenceAndAdvice(found, id("advice"), report.postmortem ? "What to try once the job runs again" : undefined));
    if (!findings.length && checked.length) why.append(element("p", { className: "hint" }, `No findings. Checked: ${checked.join(", ")}.`));
    const place = found.where && element("div", {});
    if (place) {
      const where = element("code", { className: "where", ...id("where") }, found.where);
      place.append(element("dl", {}, element("dt", {}, "Where"), element("dd", {}, where)), ...sourceLines(source || {}));
    }
    (place || why).append(...momentLink(found, moment, report, firstRank, views));
    const card = element("section", { className: "answer", ...id("verdict") }, why, ...(place ? [place] : []));
    card.dataset.kind = at || !findings.length ? (found.kind ?? "later") : "first";
    $("#findings").append(card);
  });
}

function drawFigures(report, rankIndex, stepChart) {
  const { ranks } = report.summary;
  const rank = ranks[rankIndex];
  const suffix = ranks.length > 1 ? `, ${rank.label}` : "";
  const add = (title, value, detail, onclick) => $("#figures").append(element(onclick ? "button" : "div", { className: "figure", onclick },
    element("span", {}, title + suffix), element("b", {}, value), element("span", {}, detail)));
  const { device } = rank;
  const steps = finishedSteps(rank.steps);
  if (steps.length) add("Median step", time(rank.median_step_ms * 1e3), `of ${plural(steps.length, "step")}`);
  if (steps.length > 1) {
    const { step, duration_ms: ms } = slowest(steps);
    add("Slowest step", time(ms * 1e3), `show step ${step}`, () => stepChart.goTo(step, rankIndex));
  }
  if (rank.slowdown) {
    add("Before the capture", time(rank.normal_step_ms * 1e3), `recorded steps took ${rank.slowdown.toFixed(2)}× that`);
    add("Profiler's cost", rank.profiler_ms ? `~${time(rank.profiler_ms * 1e3)}` : "none seen", "in each step");
  }
  if (device) {
    const [busy, idle] = [device.busy_phases, device.idle_phases].map((phases) => sum(Object.values(phases)));
    if (busy) add("Device busy", percent(busy / (busy + idle)), `idle for ${time(idle * 1e3)}${steps.length ? " a step" : ""}`);
  }
  if (rank.utilization) add("Of peak FLOP/s", percent(rank.utilization), "over the whole step");
  if (device?.comm_us) add("Overlap", percent(device.overlap_us / device.comm_us), `of ${time(device.comm_us)} in collectives`);
  if (rank.delegate_us !== null) add("Delegates", time(rank.delegate_us), "in all");
  for (const memory of rank.memory) add("Peak memory", bytes(memory.peak_bytes), memory.device);
  $("#figures").hidden = !$("#figures").firstChild;
}
