// The card that says why the job ended, if the source is a capture of a process that died.

const MAX_PROCESSES = 16;

function lastStack({ frames, exception, where_age_s: age }) {
  if (!frames.length) return [];
  const title = age !== null ? `Last seen, ${seconds(Math.max(age, 0))} before the end` : exception ? "Traceback" : "Stack at the end";
  const rows = frames.map((frame) =>
    element("div", { title: frame?.file ?? "" }, frame ? `${frame.function} (${frame.file.split("/").at(-1)}:${frame.line})` : "…"));
  return [element("dt", {}, title), element("dd", {}, element("pre", { className: "source" }, ...rows))];
}

function processList(processes) {
  if (processes.length < 2) return [];
  const began = Math.min(...processes.map((death) => death.time));
  const items = processes.slice(0, MAX_PROCESSES).map(({ label, end, where, where_age_s: age, time: ended }) =>
    element("li", {}, element("b", {}, label), ` ${end}${where ? `, ${age === null ? "" : "last seen "}in ${shortPlace(where)}` : ""} (+${(ended - began).toFixed(2)} s)`));
  if (processes.length > MAX_PROCESSES) items.push(element("li", {}, `and ${count(processes.length - MAX_PROCESSES)} more`));
  return [element("dt", {}, "Processes that ended"), element("dd", {}, element("ul", {}, ...items))];
}

function drawPostmortem({ postmortem }, timeline) {
  if (!postmortem) return;
  const { id, finding, headline, processes } = postmortem;
  const [first] = processes;
  const sentences = finding.slice(headline.length).trim().split(/(?<=\.) (?=[A-Z`])/).filter(Boolean);
  const facts = element("dl", {}, ...processList(processes));
  if (first.operators.length) facts.append(element("dt", {}, "Open at the end"), element("dd", {}, element("code", {}, first.operators.join(" > "))));
  const why = element("div", {},
    element("div", { className: "tags" }, element("span", { className: "tag" }, `post-mortem ${id}`)),
    element("h1", {}, headline),
    element("ul", {}, ...[...sentences, ...postmortem.notes, ...first.notes].map((text) => element("li", {}, ...prose(text)))),
    facts);
  const place = element("div", {}, element("dl", {}, ...lastStack(first)));
  if (first.memory.length > 1) {
    const curve = { name: first.label, x: first.memory.map(({ age_s: age }) => -age), y: first.memory.map((reading) => reading.bytes) };
    place.append(memoryChart("Memory until the end", [curve], (x) => (x > -0.5 ? "the end" : ago(x)), first.memory_limit_bytes));
  }
  // The capture need not be of the process that failed first.
  const shown = processes.find(({ moment }) => moment) ?? first;
  const what = shown === first ? "its last moments" : `the last moments of ${shown.label}`;
  if (!postmortem.is_later) place.append(link(() => timeline.showEnd(shown.moment), `Show ${what} on the timeline`));
  $("#postmortem").append(why, place);
  $("#postmortem").hidden = false;
  $("#findings").append(element("h2", {}, postmortem.is_later ? "Its earlier steps" : "Its last steps"));
}
