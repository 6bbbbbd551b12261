// The entry point of a history, which fills its page.

const PERIODS = [{ letter: "Before", className: "side-a" }, { letter: "After", className: "side-b" }];

const momentOf = ({ at, step }) => `${zonedClock(at)}, step ${count(step)}`;
const changeTags = ({ kind, cause, culprit }) => tagsOf(kind, cause, culprit !== null && `in rank ${culprit}`);

function goToChange(at) {
  hideTip();
  const section = $(`#change-${at + 1}`);
  section.focus({ preventScroll: true });
  section.scrollIntoView();
}

function drawLatest({ changes, runs }) {
  const latest = changes.at(-1);
  const parts = latest ? [
    changeTags(latest),
    element("h1", {}, ...prose(latest.finding || latest.pace)),
    element("div", {}, `${momentOf(latest)}: ${latest.pace}`),
    link(() => goToChange(changes.length - 1), "Show this change"),
  ] : [element("h1", {}, runs.length ? "No lasting change of pace was found." : "No steps have been recorded.")];
  $("#latest").classList.add(toneOf(!latest?.is_slower));
  $("#latest").append(element("div", {}, ...parts));
}

function changeSection(change, at) {
  const { whose, capture, advice, lines } = change;
  const longest = largest(lines.flatMap(({ values }) => values));
  const evidence = [[momentOf(change), ...whose].join(" · "), change.pace];
  if (capture) evidence.push(`Capture \`${capture}\` has some steps after it.`);
  const tags = changeTags(change);
  tags.prepend(element("b", {}, `Change ${at + 1}`));
  const rows = lines.map((line) => changeRow(toneOf(line.is_better), [
    tagsOf(line.change, line.state, line.noise && `noise ±${line.noise}`),
    element("h3", {}, element("code", {}, line.where || "(no line)")),
    pairedBars(line, longest, PERIODS),
  ], sourceLines(line.source)));
  return element("section", { id: `change-${at + 1}`, className: `pace-change ${toneOf(!change.is_slower)}`, tabIndex: -1 },
    tags, element("h2", {}, ...prose(change.finding)), ...evidenceAndAdvice({ evidence, advice }), ...rows);
}

const shown = await loadData();
showFrame({ title: shown.title, subject: shown.title, command: shown.command, warnings: [] });
shown.notes.forEach(notice);
drawLatest(shown);
if (shown.runs.length) drawPace(shown, goToChange);
drawGauges(shown);
$("main").append(...shown.changes.map(changeSection).reverse());
setUpThemeButton(() => {});
