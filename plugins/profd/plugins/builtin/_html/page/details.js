// The panel below the timeline, which tells all that is known of the selected span.

const NO_SELECTION = "Click a span, or use the arrow keys, for its arguments and line. Drag to pan. To zoom, pinch, double-click, or use Ctrl and the wheel.";

function lineOf({ lines }, { row, at }) {
  const [line, away] = [lines[row.line?.[at] ?? 0], row.away?.[at]];
  if (!line) return [];
  if (!away) return [["Line", line]];
  return [["Near line", line, `No stack sample fell in this operator. The sampled ones around it, from ${time(away)} away, ran under this line.`]];
}

function showDetails(timeline) {
  const { selected: span, labels, ranks } = timeline;
  if (!span) return $("#details").replaceChildren(element("p", { className: "hint" }, NO_SELECTION));
  const { thread, row, at } = span;
  const { name, category } = labels[row.label[at]];
  const start = startOf(span);
  const step = timeline.stepsByRank.get(thread.rank)?.findLast((each) => each[2] <= start && start < each[2] + each[3]);
  const place = [ranks.length > 1 && ranks[thread.rank].label, thread.title, step && `step ${step[1]}`, `at ${time(start)}`];
  const launcher = timeline.launchers[row.launcher?.[at] ?? 0];
  const facts = [...lineOf(timeline, span), ...(launcher ? [["Launched by", launcher]] : []), ...timeline.args[row.args?.[at] ?? 0]];
  const entries = facts.flatMap(([title, value, caveat]) => [
    element("dt", {}, title),
    element("dd", {}, element("code", {}, value), ...(caveat ? [" ", element("span", { className: "hint" }, caveat)] : [])),
  ]);
  $("#details").replaceChildren(
    element("h3", {}, element("code", {}, name.slice(0, 2000))),
    element("p", {}, element("b", {}, time(lengthOf(span))), ` · ${[category, ...place].filter(Boolean).join(" · ")}`),
    element("dl", {}, ...entries));
}
