// Sortable tables of operators, scopes, modules, layers, kernels, host code, devices, shapes and collectives.

const FIRST_ROWS = 12;
const MORE_ROWS = 200;
const OP_TABLES = {
  Operators: ["operator", "runtime"],
  Scopes: ["scope", "data", "gc"],
  Modules: ["module"],
  Kernels: ["kernel"],
  Delegates: ["delegate"],
};

/**
 * The tables that have rows. Each has a title, rows, a column to sort by, columns of
 * [heading, value, format], and a function that shows a row on the timeline.
 */
function tablesOf({ summary, moments, longest }, timeline) {
  const placeOf = (spot) => `${spot.function} (${spot.file}:${spot.line})`;
  const showLongest = (key) => (row) => {
    const moment = longest[key][summary[key].indexOf(row)];
    if (moment) timeline.showMoment(moment);
    else timeline.showNothing();
  };
  const tables = Object.entries(OP_TABLES).map(([title, kinds]) => ({
    title,
    rows: summary.ops.filter((op) => kinds.includes(op.kind)),
    sort: 2,
    show: (op) => timeline.showName(op.name, op.category),
    columns: [
      ["Name", (op) => op.name, title === "Kernels" ? shortKernel : String],
      ["Calls", (op) => op.calls, count],
      ["Self", (op) => op.self_us, time],
      ["Total", (op) => op.total_us, time],
      ["Each call", (op) => op.total_us / op.calls, time],
      ["Launched", (op) => op.device_us, time],
      ["Rate", (op) => op.flops_per_s, flopRate],
    ],
  }));
  tables.push({
    title: "Layers",
    rows: summary.layers,
    sort: 0,
    inOrder: true,
    show: (layer) => timeline.showName(layer.span),
    columns: [
      ["Layer, in a step", (layer) => "\u2003".repeat(layer.depth) + layer.name, String],
      ["Calls", (layer) => layer.calls, count],
      ...[["Forward", "forward_ms"], ["Backward", "backward_ms"], ["Host forward", "host_forward_ms"], ["Host backward", "host_backward_ms"]]
        .map(([title, key]) => [title, (layer) => layer[key], (ms) => time(ms * 1e3)]),
    ],
  }, {
    title: summary.ranks.some((rank) => rank.samples) ? "Hottest lines" : "Host code",
    rows: summary.hotspots,
    sort: 1,
    show: (spot) => (moments.get(placeOf(spot)) ? timeline.showMoment(moments.get(placeOf(spot))) : timeline.showText(spot.function)),
    columns: [
      ["Function", placeOf, shortPlace],
      [summary.ranks.some((rank) => rank.steps.length) ? "In a step" : "Time", (spot) => spot.step_ms * 1e3, time],
    ],
  }, {
    title: "Devices",
    rows: summary.ranks.filter((rank) => rank.device),
    sort: 2,
    show: (rank) => timeline.showWholeRank(summary.ranks.indexOf(rank)),
    columns: [
      ["Rank", (rank) => rank.label, String],
      ...["Span", "Busy", "Idle", "Compute", "Comm"].map((title) =>
        [title, (rank) => rank.device[`${title.toLowerCase()}_us`], time]),
      ["Overlapped", ({ device }) => (device.comm_us ? device.overlap_us / device.comm_us : null), percent],
    ],
  }, {
    title: "Shapes",
    rows: summary.shapes,
    sort: 2,
    show: showLongest("shapes"),
    columns: [
      ["Operator", (shape) => `${shape.name} ${shape.inputs}`, String],
      ["Calls", (shape) => shape.calls, count],
      ["Time", (shape) => shape.time_us, time],
      ["Arithmetic", (shape) => shape.flops_per_s, flopRate],
      ["Memory", (shape) => shape.bytes_per_s, byteRate],
      ["Bound by", (shape) => (shape.bound ? Number(shape.bound === "memory") : null), (memory) => (memory ? "memory" : "arithmetic")],
      ["Of peak", (shape) => shape.peak_share, percent],
    ],
  }, {
    title: "Collectives",
    rows: summary.collectives,
    sort: 2,
    show: showLongest("collectives"),
    columns: [
      ["Collective", ({ operation, group }) => (group ? `${operation}, group ${group}` : operation), String],
      ["Calls", (each) => each.calls, count],
      ["On a rank", (each) => each.time_us, time],
      ["Waiting", (each) => each.waiting_us, time],
      ["Size", (each) => each.size_bytes, bytes],
      ["Bus", (each) => each.bus_bytes_per_s, byteRate],
    ],
  });
  for (const table of tables) {
    table.columns = table.columns.filter(([, value]) => table.rows.some((row) => value(row) !== null));
    table.descending = !table.inOrder;
  }
  return tables.filter((table) => table.rows.length);
}

function drawTable(table, limit = FIRST_ROWS) {
  const [, name] = table.columns[0];
  const [, key] = table.columns[table.sort];
  const wanted = $("#filter").value.toLowerCase();
  const order = table.sort ? (a, b) => a - b : new Intl.Collator("en", { numeric: true }).compare;
  const rows = table.rows
    .filter((row) => name(row).toLowerCase().includes(wanted))
    .sort((a, b) => (table.inOrder && !table.sort ? 0 : order(key(a), key(b)) * (table.descending ? -1 : 1)));
  const maximum = table.sort ? largest(rows.map(key)) : 0;

  const headings = table.columns.map(([title], at) => {
    function onclick() {
      table.descending = at === table.sort ? !table.descending : at > 0;
      table.sort = at;
      drawTable(table, limit);
      $("th[aria-sort] button").focus();
    }
    const heading = element("th", {}, element("button", { onclick }, title));
    if (at === table.sort) heading.setAttribute("aria-sort", table.descending ? "descending" : "ascending");
    return heading;
  });
  const lines = rows.slice(0, limit).map((row) => {
    const [label, ...figures] = table.columns.map(([, value, format]) => (value(row) === null ? "" : format(value(row))));
    const first = element("td", { title: name(row) }, link(null, element("span", {}, label)));
    // Dragging over a row's figures selects them, and ends in a click too.
    const onclick = ({ target }) => (target.closest("button") || !getSelection().containsNode(target, true) || getSelection().isCollapsed) && table.show(row);
    const style = { "--share": `${maximum && (100 * key(row)) / maximum}%` };
    return element("tr", { style, onclick }, first, ...figures.map((figure) => element("td", {}, figure)));
  });
  $("#table").replaceChildren(element("thead", {}, element("tr", {}, ...headings)), element("tbody", {}, ...lines));
  $("#no-rows").textContent = rows.length ? "" : `No row of ${table.title} matches “${$("#filter").value}”.`;
  Object.assign($("#more"), {
    hidden: rows.length <= limit,
    textContent: `Show more (${count(rows.length - limit)} left)`,
    onclick() {
      drawTable(table, limit + MORE_ROWS);
      focusOn($("#table tbody").children[limit]);
    },
  });
  $("#filter").oninput = () => drawTable(table);
}

function drawTables(report, timeline) {
  const tabs = tablesOf(report, timeline).map((table) => {
    const tab = element("button", {}, table.title);
    tab.setAttribute("role", "tab");
    tab.onclick = () => {
      for (const other of tabs) other.setAttribute("aria-selected", other === tab);
      drawTable(table);
    };
    return tab;
  });
  $("#tabs").append(...tabs);
  $("#tables").hidden = !tabs.length;
  tabs[0]?.click();
}
