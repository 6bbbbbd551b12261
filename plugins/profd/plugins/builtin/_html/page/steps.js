// The chart of steps: a column for each, or for the slowest of each group if they would be too thin to hit.

const MIN_COLUMN_WIDTH = matchMedia("(pointer: coarse)").matches ? 24 : 14;

class StepChart {
  constructor({ summary, phases }, firstRank, timeline) {
    Object.assign(this, { ranks: summary.ranks, names: phases, timeline, chart: $("#step-chart"), picked: -1 });
    $("#steps").hidden = !this.ranks.some((rank) => rank.steps.length > 1);
    // One scale for all ranks, so that switching between them compares them.
    this.longest = largest(this.ranks.flatMap((rank) => finishedSteps(rank.steps).map((step) => step.duration_ms)));
    fillSelect($("#step-rank"), this.ranks, firstRank, (rank) => this.showRank(rank));
    const move = (by) => this.pick(clamp(this.picked + by, 0, this.steps.length - 1));
    onKeys(this.chart, {
      ArrowLeft: () => move(-1),
      ArrowRight: () => move(1),
      PageUp: () => move(-this.groupSize * 5),
      PageDown: () => move(this.groupSize * 5),
      Home: () => move(-Infinity),
      End: () => move(Infinity),
      Enter: () => this.open(Math.max(this.picked, 0)),
    });
    $("#step-number").onchange = () => {
      const at = this.steps.findIndex(({ step }) => step === $("#step-number").valueAsNumber);
      if (at >= 0) this.pick(at);
      else $("#step-reading").textContent = "That step was not recorded.";
    };
    onKeys($("#step-number"), { Enter: () => this.goTo($("#step-number").valueAsNumber) });
    new ResizeObserver(() => this.draw()).observe(this.chart);
  }

  showRank(rank) {
    Object.assign(this, { rank, steps: this.ranks[rank].steps, picked: -1 });
    Object.assign($("#step-number"), { value: "", min: this.steps[0]?.step, max: this.steps.at(-1)?.step });
    $("#step-reading").textContent = "Choose a step to see it on the timeline.";
    this.draw();
  }

  describe({ step, phases, finished }) {
    if (!finished) return `Step ${step}: unfinished\nThe process died in it, so it is left out of the mean and the median.`;
    return describePhases(`Step ${step}`, phases, this.names);
  }

  /** Selects a step and moves the timeline to it, but leaves the page and the focus where they are. */
  pick(at) {
    if (!this.steps[at]) return;
    this.picked = at;
    $("#step-number").value = this.steps[at].step;
    $("#step-reading").textContent = this.describe(this.steps[at]).replaceAll("\n", " · ");
    this.timeline.showStep(this.rank, this.steps[at].step);
    this.draw();
  }

  open(at) {
    this.pick(at);
    this.timeline.enter();
  }

  goTo(number, rank = this.rank) {
    if (rank !== this.rank) this.showRank(($("#step-rank").value = rank));
    const at = this.steps.findIndex(({ step }) => step === number);
    if (at >= 0) this.open(at);
    else $("#step-reading").textContent = "That step was not recorded.";
  }

  draw() {
    const { steps, chart, picked } = this;
    const size = (this.groupSize = Math.ceil(steps.length / Math.max(Math.floor(chart.clientWidth / MIN_COLUMN_WIDTH), 1)));
    const groups = Math.ceil(steps.length / size) || 0;
    $("#steps h2").textContent = size > 1 ? `Steps: the slowest of each ${count(size)}` : "Steps";
    const [lines, top] = gridLines(this.longest, (ms) => time(ms * 1e3));
    const labelled = Math.ceil(groups / Math.max(Math.floor(chart.clientWidth / 60), 1));
    const columns = Array.from({ length: groups }, (_, group) => {
      const isPicked = Math.floor(picked / size) === group;
      const own = steps.slice(group * size, (group + 1) * size);
      const step = isPicked ? steps[picked] : (own.find(({ finished }) => !finished) ?? slowest(own));
      const bar = step.finished
        ? element("div", { style: { height: `${(100 * step.duration_ms) / top}%` } }, ...segments(step.phases))
        : element("div", { className: "unfinished" }, "died");
      const className = isPicked ? "column picked" : "column";
      const column = element("div", { className, onclick: () => this.open(steps.indexOf(step)) }, bar);
      if (group % labelled === 0) column.append(element("span", {}, String(step.step)));
      return withTip(column, this.describe(step));
    });
    chart.replaceChildren(...lines, element("div", { className: "columns" }, ...columns));
  }
}
