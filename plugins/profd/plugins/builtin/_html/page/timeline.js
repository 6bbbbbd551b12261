// The timeline's state: which lanes and which time are in view, and which span is selected.
// Times are microseconds. A span is { thread, row, at }: an index into the columns of one of a thread's rows.

const AXIS_HEIGHT = 24;
const HEADING_HEIGHT = 26;
const ROW_HEIGHT = 19;
const LANE_GAP = 3;
const MIN_VIEW_US = 0.5;
const ALL_RANKS = -1;

const startOf = ({ row, at }) => row.start[at];
const lengthOf = ({ row, at }) => row.length[at];

/** The index of the first span of a row that ends at or after this time. */
function firstSpanFrom(row, moment) {
  let [low, high] = [0, row.start.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (row.start[middle] + row.length[middle] < moment) low = middle + 1;
    else high = middle;
  }
  return low;
}

/** The index of the span of a row that is nearest to this time, and how far it is. */
function nearestSpan(row, moment) {
  const distance = (at) => Math.max(row.start[at] - moment, moment - row.start[at] - row.length[at], 0);
  const next = Math.min(firstSpanFrom(row, moment), row.start.length - 1);
  const at = next && distance(next - 1) < distance(next) ? next - 1 : next;
  return [at, distance(at)];
}

/** The indices of the ranks: the one at fault, the one that waits longest for it, and the others. */
function comparedRanks({ ranks, verdict }) {
  const order = ranks.map((_, index) => ({ index, role: "" }));
  const late = ranks.findIndex(({ rank }) => rank !== null && rank === verdict.rank);
  if (late < 0) return order;
  const waits = ranks.map(({ phases, device }) => device?.comm_us || (phases?.communication_ms ?? 0));
  const others = order.filter(({ index }) => index !== late);
  const waiter = others.reduce((a, b) => (waits[b.index] > waits[a.index] ? b : a), others[0]);
  if (waiter && waits[waiter.index] > waits[late]) waiter.role = "waits the longest";
  const first = { index: late, role: verdict.kind === "straggler" ? "the straggler" : "at fault" };
  return [first, ...others.filter(({ role }) => role), ...others.filter(({ role }) => !role)];
}

/** Cuts each title of a rank's threads around the numbers that tell it from the others, as in "worker 3". */
function splitTitles(threads) {
  const pieces = threads.map(({ title }) => title.split(/(\d+)/));
  const before = (own, at) => own.slice(0, at).join("");
  const next = Map.groupBy(pieces.flatMap((own) => own.map((piece, at) => [before(own, at), piece])), ([prefix]) => prefix);
  threads.forEach((thread, index) => {
    thread.parts = [""];
    pieces[index].forEach((piece, at, own) => {
      if (at % 2 && next.get(before(own, at)).some(([, other]) => other !== piece)) thread.parts.push(piece, "");
      else thread.parts.push(thread.parts.pop() + piece);
    });
  });
}

/** Where a title has no room, those numbers are the last to go. */
const titleParts = ({ parts }) => parts.map((text, at) => element("span", { className: at % 2 ? "telling" : "" }, text));

class Timeline {
  constructor({ timeline, summary }, firstRank) {
    Object.assign(this, timeline, { ranks: summary.ranks, order: comparedRanks(summary), selected: null, band: null });
    this.canvas = $("canvas");
    this.byRank = Map.groupBy(this.threads, (thread) => thread.rank);
    this.byRank.forEach(splitTitles);
    this.stepsByRank = Map.groupBy(this.steps, ([rank]) => rank);
    const ends = this.threads.flatMap(({ rows }) => rows.map((row) => row.start.at(-1) + row.length.at(-1)));
    this.end = Math.max(largest(ends), MIN_VIEW_US);
    this.from = 0;
    this.width = this.end;
    this.painter = new Painter(this);
    this.search = new Search(this);
    $("#timeline").hidden = !this.threads.length;
    if (this.left_out) $("#left-out").textContent = `${count(this.left_out)} of the shortest and deepest spans are not drawn.`;
    $("#timeline-rank").add(new Option("all ranks", ALL_RANKS));
    fillSelect($("#timeline-rank"), this.ranks, firstRank, (rank) => this.showRank(rank));
    addGestures(this);
    showDetails(this);
    const steps = this.stepsByRank.get(firstRank) ?? [];
    if (steps.length > 2) {
      const [, , start, length] = steps[steps.length >> 1];
      this.show(start - length / 20, 2.1 * length);
    }
  }

  /** With all ranks, each thread is folded to its first rows, so that ranks fit beside each other. */
  showRank(rank) {
    $("#timeline-rank").value = this.rank = rank;
    for (const thread of this.threads) thread.open = rank !== ALL_RANKS && thread.stream === null;
    if (this.selected && !this.isShown(this.selected.thread)) this.select(null);
    this.search.update();
    this.layOut();
    $("#scroller").scrollTop = 0;
  }

  isShown(thread) {
    return this.rank === ALL_RANKS || this.rank === thread.rank;
  }

  layOut() {
    const titles = [];
    this.lanes = [];
    this.blocks = [];
    let y = AXIS_HEIGHT;
    const place = (node, height) => Object.assign(node.style, { top: `${y}px`, height: `${height}px` }) && titles.push(node);
    for (const { index, role } of this.rank === ALL_RANKS ? this.order : [{ index: this.rank }]) {
      if (this.rank === ALL_RANKS) {
        place(element("div", { className: "heading" }, element("b", {}, this.ranks[index].label), role && ` · ${role}`), HEADING_HEIGHT);
        y += HEADING_HEIGHT;
      }
      const top = (y += LANE_GAP);
      for (const thread of this.byRank.get(index) ?? []) {
        const folded = thread.steps ? 2 : 1;
        const rows = thread.open ? thread.rows : thread.rows.slice(0, folded);
        place(this.laneTitle(thread, thread.rows.length > folded), rows.length * ROW_HEIGHT);
        for (const row of rows) {
          this.lanes.push({ y, thread, row });
          y += ROW_HEIGHT;
        }
        y += LANE_GAP;
      }
      this.blocks.push({ rank: index, top, bottom: y });
    }
    $("#lanes").replaceChildren(...titles);
    $("#scroller").style.setProperty("--sheet", `${y}px`);
    this.draw();
  }

  laneTitle(thread, folds) {
    if (!folds) return (thread.node = element("div", { className: "lane", title: thread.title }, ...titleParts(thread)));
    const onclick = () => {
      thread.open = !thread.open;
      this.layOut();
      thread.node.focus();
    };
    // On the canvas, the arrow keys open lanes too, so these need not lengthen the way through the page.
    const properties = { className: "lane", title: thread.title, ariaExpanded: thread.open, tabIndex: -1, onclick };
    return (thread.node = element("button", properties, ...titleParts(thread)));
  }

  draw() {
    hideTip();
    this.painter.draw();
    $("#range").textContent = `Showing ${time(this.width)} of ${time(this.end)}, from ${time(this.from)}.`;
  }

  show(from, width) {
    this.width = clamp(width, MIN_VIEW_US, this.end);
    this.from = clamp(from, 0, this.end - this.width);
    this.draw();
  }

  zoom(factor, anchor = 0.5) {
    const width = clamp(this.width * factor, MIN_VIEW_US, this.end);
    this.show(this.from + (this.width - width) * anchor, width);
  }

  pan(pixels) {
    this.show(this.from + (pixels * this.width) / this.canvas.clientWidth, this.width);
  }

  zoomTo(span) {
    this.show(startOf(span) - lengthOf(span) / 20, lengthOf(span) * 1.1);
  }

  /** The span under a point of the canvas, or at most `reach` pixels beside it. */
  spanAt(x, y, reach) {
    const inSheet = y + $("#scroller").scrollTop;
    const lane = this.lanes.find((each) => each.y <= inSheet && inSheet < each.y + ROW_HEIGHT);
    if (!lane || y < AXIS_HEIGHT) return null;
    const pixel = this.width / this.canvas.clientWidth;
    const [at, distance] = nearestSpan(lane.row, this.from + x * pixel);
    return distance <= reach * pixel ? { ...lane, at } : null;
  }

  select(span) {
    this.selected = span;
    this.band = null;
    showDetails(this);
    if (this.lanes) this.draw();
  }

  /** Selects a span, and changes the rank, the lanes and the time as far as is needed to see it. */
  goTo(span, { fit = false } = {}) {
    const { thread, row } = span;
    if (!this.isShown(thread)) this.showRank(thread.rank);
    if (!this.lanes.some((lane) => lane.row === row)) {
      thread.open = true;
      this.layOut();
    }
    const scroller = $("#scroller");
    const { y } = this.lanes.find((lane) => lane.row === row);
    scroller.scrollTop = clamp(scroller.scrollTop, y + 2 * ROW_HEIGHT - scroller.clientHeight, y - AXIS_HEIGHT - ROW_HEIGHT);
    const [start, length] = [startOf(span), lengthOf(span)];
    const width = fit && length ? clamp(this.width, 1.5 * length, 20 * length) : this.width;
    const inView = fit ? start >= this.from && start + length <= this.from + width : start + length > this.from && start < this.from + width;
    this.select(span);
    if (!inView || width !== this.width) this.show(start + length / 2 - width / 2, width);
  }

  /** Selects the neighbour in the same row, or the nearest span some rows down. */
  move(along, down) {
    const { selected, lanes } = this;
    if (!selected) {
      const lane = lanes.find(({ thread }) => thread.steps) ?? lanes[0];
      return lane && this.goTo({ ...lane, at: nearestSpan(lane.row, this.from + this.width / 2)[0] });
    }
    if (along) return this.goTo({ ...selected, at: clamp(selected.at + along, 0, selected.row.start.length - 1) });
    const threads = [...new Set(lanes.map(({ thread }) => thread))];
    const rows = threads.flatMap((thread) => thread.rows.map((row) => ({ thread, row })));
    const middle = (Math.max(startOf(selected), this.from) + Math.min(startOf(selected) + lengthOf(selected), this.from + this.width)) / 2;
    for (let at = rows.findIndex(({ row }) => row === selected.row) + down; rows[at]; at += down) {
      const span = { ...rows[at], at: nearestSpan(rows[at].row, middle)[0] };
      if (startOf(span) <= this.from + this.width && startOf(span) + lengthOf(span) >= this.from) return this.goTo(span);
    }
  }

  /** Brings the timeline into view, and gives it the keyboard. */
  enter() {
    reveal($("#timeline"));
    this.canvas.focus({ preventScroll: true });
  }

  showStep(rank, number) {
    const step = this.stepsByRank.get(rank)?.find((each) => each[1] === number);
    if (!step) return;
    const [, , start, length] = step;
    if (this.rank !== ALL_RANKS) this.showRank(rank);
    this.search.clear();
    const spans = this.byRank.get(rank).filter(({ steps }) => steps)
      .flatMap((thread) => thread.rows.map((row) => ({ thread, row, at: nearestSpan(row, start + length / 2)[0] })));
    const span = spans.find((each) => this.labels[each.row.label[each.at]].kind === "STEP");
    if (span) this.goTo(span);
    this.show(start, length);
  }

  showMoment({ track, start, length, name }) {
    const thread = this.threads.find((each) => each.track === track);
    if (!this.isShown(thread)) this.showRank(thread.rank);
    const step = this.stepsByRank.get(thread.rank)?.find((each) => each[2] <= start && start <= each[2] + each[3]);
    this.search.jumpTo(name, { thread, start, length });
    const width = Math.max(length * 2, Math.min(step?.[3] ?? this.end, length * 20 || Infinity));
    this.band = [start, length];
    this.show(start + length / 2 - width / 2, width);
    this.enter();
  }

  showName(name, category) {
    this.search.jumpTo(name, { category });
    this.enter();
  }

  showNothing() {
    this.search.clear();
    this.select(null);
    $("#details").replaceChildren(element("p", { className: "hint" }, "That call is among the spans that are not drawn."));
    this.enter();
  }

  showText(text) {
    this.search.jumpTo(text, { exact: false });
    this.enter();
  }

  showWholeRank(rank) {
    this.showRank(rank);
    this.show(0, this.end);
    this.enter();
  }

  /** Shows all ranks, over a step of this one, by default its middle one, and the same step of the others. */
  showBesideOthers(rank, step) {
    const own = this.stepsByRank.get(rank) ?? [];
    const same = this.steps.filter(([, number]) => number === (step ?? own[own.length >> 1]?.[1]));
    const from = same.length ? Math.min(...same.map(([, , start]) => start)) : 0;
    this.showRank(ALL_RANKS);
    this.show(from, largest(same.map(([, , start, length]) => start + length - from)) || this.end);
    this.enter();
  }

  /** Selects `moment`, if there is one, and shows the last two steps of its rank. */
  showEnd(moment) {
    if (moment) this.showMoment(moment);
    this.search.clear();
    const start = (this.stepsByRank.get(this.selected?.thread.rank) ?? this.steps).at(-2)?.[2] ?? 0;
    this.show(start, this.end - start);
    this.enter();
  }
}
