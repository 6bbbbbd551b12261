// The entry point: decompresses the embedded data, and fills the page.

const THEME_KEY = "profd-theme";

/** A browser may refuse a file its storage. The choice then lasts only until the page is left. */
function withStorage(use) {
  try {
    return use(localStorage);
  } catch {
    return null;
  }
}

function setUpThemeButton(redraw) {
  const prefersDark = matchMedia("(prefers-color-scheme: dark)");
  const { style } = document.documentElement;
  prefersDark.onchange = redraw;
  $("#theme").onclick = () => {
    const dark = style.colorScheme ? style.colorScheme === "dark" : prefersDark.matches;
    style.colorScheme = dark ? "light" : "dark";
    withStorage((storage) => storage.setItem(THEME_KEY, style.colorScheme));
    redraw();
  };
}

function drawHeader({ name, events, command, time: recorded, summary, postmortem }) {
  const when = recorded && new Date(recorded * 1e3).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "long" });
  document.title = `${postmortem ? "post-mortem" : summary.verdict.kind} · ${name}`;
  $("#subject").textContent = [name, when, plural(summary.ranks.length, "rank"), plural(events, "event")].filter(Boolean).join(" · ");
  $("#command").textContent = $("#command").title = command;
  summary.warnings.forEach((warning) => notice(`Warning: ${warning}`));
}

document.documentElement.style.colorScheme = withStorage((storage) => storage.getItem(THEME_KEY)) ?? "";
const unpacked = new Blob([decodeEmbedded("#report-data")]).stream().pipeThrough(new DecompressionStream("gzip"));
const report = await new Response(unpacked).json();
report.moments = new Map(report.moments);
const { ranks, verdict } = report.summary;
const firstRank = Math.max(ranks.findIndex(({ rank }) => rank !== null && rank === verdict.rank), 0);

$("main").hidden = false;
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
addEventListener("scroll", hideTip);
