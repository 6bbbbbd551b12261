// A flame graph that grows downwards. Each box is as wide as its share of the time.

const FLAME_ROW_HEIGHT = 20;
const MIN_FLAME_SHARE = 0.002;
const FLAME_TITLES = { samples: "Python stacks", operators: "Operators and scopes", calls: "Python calls" };

/** The root of the tree that a list of [parent, name, value, own] stands for. */
function flameTree(list) {
  const nodes = list.map(([, name, value, own]) => ({ name, value, own, children: [] }));
  list.forEach(([parent], at) => (nodes[at].parent = nodes[parent])?.children.push(nodes[at]));
  for (const { children } of nodes) children.sort((a, b) => b.value - a.value);
  return nodes[0];
}

class FlameGraph {
  constructor({ flames, summary }, firstRank, timeline) {
    this.chart = $("#flame-chart");
    const order = new Map(timeline.threads.map((thread, at) => [thread.track, at]));
    const threadOf = (flame) => timeline.threads[order.get(flame.track)];
    const place = (flame) => Object.keys(FLAME_TITLES).indexOf(flame.of);
    flames.sort((a, b) => threadOf(a).rank - threadOf(b).rank || place(a) - place(b) || order.get(a.track) - order.get(b.track));
    for (const flame of flames) {
      const { rank, title } = threadOf(flame);
      const whose = summary.ranks.length > 1 ? [summary.ranks[rank].label] : [];
      flame.label = [...whose, FLAME_TITLES[flame.of], title].join(" · ");
    }
    $("#flame").hidden = !flames.length;
    const own = flames.filter((flame) => threadOf(flame).rank === firstRank);
    // The thread that takes the steps, unless it only waits, as a server's listener does.
    const busiest = own.reduce((a, b) => (b.busy > 4 * a.busy ? b : a), own[0]);
    const first = Math.max(flames.indexOf(busiest), 0);
    fillSelect($("#flame-source"), flames, first, (at) => this.show(flames[at]));
    $("#flame-source").hidden = false;

    const sibling = (by) => {
      const all = this.selected.parent?.children ?? [];
      this.select(all[all.indexOf(this.selected) + by]);
    };
    onKeys(this.chart, {
      ArrowUp: () => this.select(this.selected.parent),
      ArrowDown: () => this.select(this.selected.children[0]),
      ArrowLeft: () => sibling(-1),
      ArrowRight: () => sibling(1),
      Enter: () => this.zoom(this.selected),
      Escape: () => this.zoom(this.root),
    });
  }

  show({ nodes, of }) {
    Object.assign(this, { samples: of === "samples", isPython: of !== "operators" });
    this.zoom((this.root = flameTree(nodes)));
  }

  describe({ name, value }) {
    const amount = this.samples ? plural(value, "sample") : time(value);
    return `${name.slice(0, 400)}: ${amount} (${percent(value / this.root.value)})`;
  }

  select(node) {
    if (!node) return;
    if (!this.boxes.has(node)) return this.zoom(node);
    this.boxes.get(this.selected)?.classList.remove("picked");
    this.boxes.get((this.selected = node)).classList.add("picked");
    if (document.activeElement === this.chart) this.boxes.get(node).scrollIntoView({ block: "nearest" });
    $("#flame-reading").textContent = this.describe(node) + (node === this.root ? ". Choose a box to zoom to it." : "");
  }

  zoom(focus) {
    this.boxes = new Map();
    const above = [];
    for (let node = focus.parent; node; node = node.parent) above.unshift(node);
    let rows = 0;
    const add = (node, depth, left, width) => {
      const kind = !node.parent || node.name === "steps" ? "STEP" : this.isPython ? "PYTHON" : "HOST";
      const colour = colourNameOf({ name: node.name, category: "op", kind, library: this.isPython && !node.own });
      const style = {
        top: `${depth * FLAME_ROW_HEIGHT}px`, left: `${100 * left}%`, width: `${100 * width}%`,
        background: `var(--${colour})`, color: textColourOn(colour),
      };
      const box = element("div", { style, onclick: () => this.zoom(node) }, width > 0.015 ? shownName({ name: node.name, kind }).slice(0, 200) : "");
      this.boxes.set(node, withTip(box, this.describe(node)));
      rows = Math.max(rows, depth + 1);
    };
    const descend = (node, depth, left) => {
      add(node, depth, left, node.value / focus.value);
      for (const child of node.children.filter(({ value }) => value >= MIN_FLAME_SHARE * focus.value)) {
        descend(child, depth + 1, left);
        left += child.value / focus.value;
      }
    };
    above.forEach((node, depth) => add(node, depth, 0, 1));
    descend(focus, above.length, 0);
    this.chart.style.height = `${rows * FLAME_ROW_HEIGHT + 4}px`;
    this.chart.replaceChildren(...this.boxes.values());
    hideTip();
    this.select(focus);
  }
}
