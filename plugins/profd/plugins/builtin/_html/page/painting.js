// Draws the timeline on its canvas, which is only as high as the part of the lanes that is in view.

/** The CSS colour variable of the phase that a span seems to belong to, so one legend serves the whole page. */
function colourNameOf({ name, category, kind, library }) {
  if (kind === "STEP" || library) return "line";
  if (kind === "PYTHON") return "python";
  if (category === "gc") return "gc_ms";
  if (category === "data" || name.startsWith("enumerate(Data")) return "input_ms";
  if (/nccl|rccl|^gloo:|c10d/i.test(name)) return "communication_ms";
  if (name.startsWith("Optimizer.")) return "optimizer_ms";
  if (/backward|autograd::/i.test(name) && kind === "HOST") return "backward_ms";
  if (kind === "LAUNCH" || kind === "DELEGATE") return "device_wait_ms";
  return kind === "DEVICE" || /op|executorch/i.test(category) ? "forward_ms" : "other_ms";
}

const textColourOn = (colourName) => ({ line: "var(--text)", backward_ms: "#fff" })[colourName] ?? "#0c1016";

/** A narrow span shows only the start of its name, so what tells it from others comes first. */
function shownName({ name, kind }) {
  if (kind === "PYTHON") return name.replace(/^(?:.*\/)?([^/]+)\((\d+)\): (.+)/, "$3 ($1:$2)");
  return kind === "DEVICE" ? shortKernel(name.slice(0, 2000)) : name;
}

class Painter {
  constructor(timeline) {
    this.timeline = timeline;
    this.colourNames = timeline.labels.map(colourNameOf);
    this.usedColours = new Set([...this.colourNames, "line", "dim", "text", "card", "page", "accent"]);
  }

  draw() {
    const { canvas, lanes, blocks, selected, band } = this.timeline;
    const { clientWidth: width, clientHeight: height } = canvas;
    if (!width) return;
    canvas.width = width * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    const context = (this.context = canvas.getContext("2d"));
    context.scale(devicePixelRatio, devicePixelRatio);
    context.font = `11px ${getComputedStyle(canvas).fontFamily}`;
    context.textBaseline = "middle";
    // A canvas cannot read light-dark(), so the browser resolves each colour on the element first.
    this.colours = {};
    for (const name of this.usedColours) {
      canvas.style.color = `var(--${name})`;
      this.colours[name] = getComputedStyle(canvas).color;
    }
    this.width = width;
    const scrolled = $("#scroller").scrollTop;
    for (const { rank, top, bottom } of blocks) {
      if (bottom > scrolled && top < scrolled + height) this.drawUnrecorded(rank, top - scrolled, bottom - top);
    }
    if (band) {
      const [left, size] = this.extent(...band);
      context.globalAlpha = 0.15;
      this.fill("accent", left, 0, Math.max(size, 2), height);
      context.globalAlpha = 1;
    }
    for (const { y, row } of lanes) {
      if (y - scrolled < 0 || y - scrolled > height) continue;
      this.drawRow(row, y - scrolled);
      if (row !== selected?.row) continue;
      const [left, size] = this.extent(startOf(selected), lengthOf(selected));
      Object.assign(context, { strokeStyle: this.colours.text, lineWidth: 2 });
      if (size >= 0) context.strokeRect(left, y - scrolled, Math.max(size - 1, 2), ROW_HEIGHT - 1);
    }
    this.drawAxis();
  }

  /** The left edge and the width, in pixels, of the part of this time that is in view. */
  extent(start, length) {
    const { from, width } = this.timeline;
    const left = Math.max(((start - from) * this.width) / width, 0);
    return [left, Math.min(((start + length - from) * this.width) / width, this.width) - left];
  }

  fill(colourName, ...rectangle) {
    this.context.fillStyle = this.colours[colourName];
    this.context.fillRect(...rectangle);
  }

  write(text, colour, left, middle, room) {
    const { context } = this;
    context.save();
    context.beginPath();
    context.rect(left, middle - ROW_HEIGHT / 2, room, ROW_HEIGHT);
    context.clip();
    context.fillStyle = colour;
    context.fillText(text.slice(0, 200), left + 4, middle);
    context.restore();
  }

  /** Shades the time between two steps whose numbers are not in a row. */
  drawUnrecorded(rank, top, height) {
    const steps = this.timeline.stepsByRank.get(rank) ?? [];
    for (let at = 1; at < steps.length; at++) {
      const [[, number, start, length], [, nextNumber, nextStart]] = [steps[at - 1], steps[at]];
      const [left, size] = this.extent(start + length, nextStart - start - length);
      if (nextNumber === number + 1 || size <= 0) continue;
      this.fill("page", left, top, size, height);
      if (size > 80) this.write("not recorded", this.colours.dim, left, top + ROW_HEIGHT / 2, size);
    }
  }

  drawRow(row, top) {
    const { from, width, labels, search } = this.timeline;
    let drawnTo = -1;
    for (let at = firstSpanFrom(row, from); row.start[at] <= from + width; at++) {
      const [left, size] = this.extent(row.start[at], row.length[at]);
      const label = row.label[at];
      const matches = search.matching?.[label];
      if (left + size < drawnTo && !matches) continue; // its pixel is painted already
      const colourName = this.colourNames[label];
      drawnTo = left + Math.max(size, 1);
      this.context.globalAlpha = matches === false ? 0.3 : 1;
      const thinnest = matches || colourName === "python" ? 2 : 0.7;
      this.fill(colourName, left, top, size > 3 ? size - 1 : Math.max(size, thinnest), ROW_HEIGHT - 1);
      if (size < 30) continue;
      const colour = colourName === "line" || matches === false ? this.colours.text : textColourOn(colourName);
      this.context.globalAlpha = matches === false ? 0.6 : 1;
      this.write(shownName(labels[label]), colour, left, top + ROW_HEIGHT / 2, size - 4);
    }
    this.context.globalAlpha = 1;
  }

  drawAxis() {
    const { from, width } = this.timeline;
    this.fill("card", 0, 0, this.width, AXIS_HEIGHT);
    const tick = tickSpacing((width * 90) / this.width);
    const [unit, size] = tick >= 1e6 ? ["s", 1e6] : ["ms", 1e3];
    const digits = Math.max(-Math.floor(Math.log10(tick / size) + 1e-9), 0);
    for (let at = Math.ceil(from / tick); at * tick < from + width; at++) {
      const [x] = this.extent(at * tick, 0);
      this.fill("line", x, 0, 1, AXIS_HEIGHT);
      this.write(`${((at * tick) / size).toFixed(digits)} ${unit}`, this.colours.dim, x + 1, AXIS_HEIGHT / 2, 100);
    }
    this.fill("line", 0, AXIS_HEIGHT - 1, this.width, 1);
  }
}
