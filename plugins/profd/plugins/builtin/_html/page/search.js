// The timeline's Highlight box: it fades the other spans, counts the matches, and steps through them.

/** Collectives are called all_reduce in one place and AllReduce in another. */
const searchable = (text) => text.toLowerCase().replaceAll("_", "");

class Search {
  constructor(timeline) {
    Object.assign(this, { timeline, box: $("#find"), exact: false, matching: null, found: [], current: -1 });
    this.box.oninput = () => {
      this.exact = false;
      this.update();
      timeline.draw();
    };
    onKeys(this.box, { Enter: () => this.step(1), "Shift+Enter": () => this.step(-1) });
    $("#next").onclick = () => this.step(1);
    $("#previous").onclick = () => this.step(-1);
  }

  clear() {
    this.box.value = "";
    this.update();
  }

  /** Finds the matches in the ranks that are shown or, if those have none, in all. */
  update() {
    const { labels, threads } = this.timeline;
    const wanted = this.exact ? this.wholeName : searchable(this.box.value);
    const test = this.exact ? ({ name }) => name === wanted : ({ name }) => searchable(name).includes(wanted);
    this.matching = this.box.value ? labels.map(test) : null;
    this.found = this.matchesIn(threads.filter((thread) => this.timeline.isShown(thread)));
    if (!this.found.length) this.found = this.matchesIn(threads);
    this.found.sort((a, b) => startOf(a) - startOf(b));
    this.current = -1;
    this.showCount();
  }

  matchesIn(threads) {
    if (!this.matching) return [];
    return threads.flatMap((thread) => thread.rows.flatMap((row) =>
      row.label.flatMap((label, at) => (this.matching[label] ? [{ thread, row, at }] : []))));
  }

  showCount() {
    const { length } = this.found;
    const total = length ? `${count(length)} ${length > 1 ? "matches" : "match"}` : "No match";
    $("#matches").textContent = this.matching ? (this.current < 0 ? total : `${count(this.current + 1)} of ${count(length)}`) : "";
    $("#next").disabled = $("#previous").disabled = !length;
  }

  step(by) {
    const { found, current } = this;
    if (!found.length) return;
    const inView = Math.max(found.findIndex((span) => startOf(span) >= this.timeline.from), 0);
    this.goTo(found[(found.length + (current < 0 ? inView + Math.min(by, 0) : current + by)) % found.length]);
  }

  goTo(span) {
    this.timeline.goTo(span, { fit: true }); // a change of rank searches again
    this.current = this.found.findIndex(({ row, at }) => row === span.row && at === span.at);
    this.showCount();
  }

  /** Goes to the match on `thread` that best fits `start` and `length`, or else to the longest of any rank. */
  jumpTo(text, { exact = true, category, thread, start, length } = {}) {
    Object.assign(this, { exact, wholeName: text });
    this.box.value = text;
    this.update();
    const { labels, threads } = this.timeline;
    const spans = this.matchesIn(thread ? [thread] : threads)
      .filter(({ row, at }) => category === undefined || labels[row.label[at]].category === category);
    const misfit = (span) => Math.abs(startOf(span) - start) + Math.abs(startOf(span) + lengthOf(span) - start - length);
    const distance = (span) => Math.max(startOf(span) - start - length, start - startOf(span) - lengthOf(span), 0);
    const isShown = (span) => this.timeline.isShown(span.thread);
    const order = thread
      ? (a, b) => distance(a) - distance(b) || misfit(a) - misfit(b)
      : (a, b) => lengthOf(b) - lengthOf(a) || isShown(b) - isShown(a) || startOf(a) - startOf(b);
    if (spans.length) this.goTo(spans.reduce((a, b) => (order(b, a) < 0 ? b : a)));
    else this.timeline.select(null);
  }
}
