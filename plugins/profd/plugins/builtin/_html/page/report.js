// The entry point of the report, which fills its page.

function drawHeader({ name, events, command, time: recorded, summary, postmortem }) {
  const when = recorded && new Date(recorded * 1e3).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "long" });
  showFrame({
    title: `${postmortem ? "post-mortem" : summary.verdict.kind} · ${name}`,
    subject: [name, when, plural(summary.ranks.length, "rank"), plural(events, "event")].filter(Boolean).join(" · "),
    command,
    warnings: summary.warnings,
  });
}

const report = await loadData();
report.moments = new Map(report.moments);
const { ranks, verdict } = report.summary;
const firstRank = Math.max(ranks.findIndex(({ rank }) => rank !== null && rank === verdict.rank), 0);

drawHeader(report);
const timeline = new Timeline(report, firstRank);
const steps = new StepChart(report, firstRank, timeline);
drawPostmortem(report, timeline);
drawFindings(report, firstRank, { timeline, steps });
drawFigures(report, firstRank, steps);
drawRanks(report);
drawLines(report, timeline);
new FlameGraph(report, firstRank, timeline);
drawGoodput(report, firstRank);
drawMemory(report, firstRank);
drawTables(report, timeline);
setUpTraceButtons(report);
setUpThemeButton(() => timeline.draw());
