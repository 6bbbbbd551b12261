// The entry point of a comparison, which fills its page.

const FIRST_CHANGES = 5;
const STATUSES = { gone: ["Gone", "better"], new: ["New", "worse"], remains: ["Remains", ""] };

function fillSection(section, rows) {
  section.append(...rows);
  section.hidden = !rows.length;
}

function drawAnswer({ title, sentences: [headline = title, ...rest], names }) {
  const sides = SIDES.flatMap(({ letter, className }, at) =>
    [element("dt", { className }, letter), element("dd", {}, element("code", {}, names[at]))]);
  $("#comparison").append(
    element("div", {}, element("h1", {}, ...prose(headline)), element("ul", {}, ...rest.map((sentence) => element("li", {}, ...prose(sentence))))),
    element("div", {}, element("dl", {}, ...sides)));
}

function drawChangedLines({ lines, lines_left_out: leftOut }) {
  const longest = largest(lines.flatMap(({ values }) => values));
  const rows = lines.map((line) => changeRow(toneOf(line.is_better), [
    tagsOf(line.change, line.is_better ? "faster in B" : "slower in B", line.noise && `noise ±${line.noise}`),
    element("h3", {}, element("code", {}, line.where)),
    pairedBars(line, longest, SIDES),
  ], sourceLines(line.source)));
  const rest = rows.splice(FIRST_CHANGES);
  if (leftOut) rest.push(element("p", { className: "hint" }, `Left out: ${plural(leftOut, "line")} with a smaller change.`));
  if (rest.length) rows.push(element("details", {}, element("summary", {}, plural(lines.length - FIRST_CHANGES, "more line")), ...rest));
  fillSection($("#changed-lines"), rows);
}

function drawChangedFindings({ findings }) {
  fillSection($("#changed-findings"), findings.map((found) => {
    const [word, tone] = STATUSES[found.status];
    const tags = tagsOf(word, found.cause, found.rank !== null && `rank ${found.rank}`, found.cost && `${found.cost} a step`);
    const place = found.where ? [element("code", { className: "where" }, found.where), ...sourceLines(found.source)] : [];
    return changeRow(tone, [tags, element("h3", {}, found.headline), ...evidenceAndAdvice(found)], place);
  }));
}

function drawChangedMemory({ memory }) {
  const longest = largest(memory.flatMap(({ values }) => values));
  fillSection($("#changed-memory"), memory.map((each) => {
    const { name, values: [a, b], change, significance } = each;
    const tone = significance === "change" ? toneOf(b < a) : "";
    const tags = change ? [tagsOf(change, { noise: "within its noise", unknown: "may be noise" }[significance])] : [];
    return changeRow(tone, [...tags, element("h3", {}, name)], [pairedBars(each, longest, SIDES)]);
  }));
}

const comparison = await loadData();
showFrame({ title: comparison.title, subject: comparison.title, warnings: comparison.warnings });
drawAnswer(comparison);
if (comparison.steps) drawBothSteps(comparison.steps);
if (comparison.losses) drawBothLosses(comparison.losses);
drawChangedLines(comparison);
drawChangedFindings(comparison);
drawChangedMemory(comparison);
setUpThemeButton(() => {});
