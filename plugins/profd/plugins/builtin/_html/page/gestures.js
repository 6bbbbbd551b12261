// What the mouse, fingers and keys do on the timeline.

const MAX_TAP_PIXELS = 6;

function addGestures(timeline) {
  const { canvas } = timeline;
  const inCanvas = ({ clientX, clientY }) => {
    const { left, top } = canvas.getBoundingClientRect();
    return [clientX - left, clientY - top];
  };
  const spanUnder = (event) => timeline.spanAt(...inCanvas(event), event.pointerType === "touch" ? 12 : 2);
  const anchorOf = (event) => inCanvas(event)[0] / canvas.clientWidth;
  const pressed = new Map(); // each pointer's last position
  let travelled = 0;

  canvas.onpointerdown = (event) => {
    travelled = pressed.size ? Infinity : 0;
    pressed.set(event.pointerId, inCanvas(event));
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    const [before, now] = [pressed.get(event.pointerId), inCanvas(event)];
    if (!before) {
      const span = spanUnder(event);
      const label = span && timeline.labels[span.row.label[span.at]];
      return showTip(event, span && `${label.name.slice(0, 400)}\n${time(lengthOf(span))} · ${label.category}`);
    }
    const other = [...pressed].find(([id]) => id !== event.pointerId)?.[1];
    travelled += Math.hypot(now[0] - before[0], now[1] - before[1]);
    if (other) {
      // The time under the finger that rests stays under it.
      const spread = ([x, y]) => Math.max(Math.hypot(x - other[0], y - other[1]), 10);
      timeline.zoom(spread(before) / spread(now), other[0] / canvas.clientWidth);
    } else timeline.pan(before[0] - now[0]);
    pressed.set(event.pointerId, now);
  };
  canvas.onpointerup = (event) => travelled <= MAX_TAP_PIXELS && timeline.select(spanUnder(event));
  canvas.onlostpointercapture = (event) => pressed.delete(event.pointerId);
  canvas.onpointerleave = hideTip;
  // With two fingers down, the browser must not take one of them for scrolling.
  canvas.addEventListener("touchmove", (event) => event.touches.length > 1 && event.cancelable && event.preventDefault(), { passive: false });
  canvas.ondblclick = (event) => {
    const span = spanUnder(event);
    if (span) timeline.zoomTo(span);
    else timeline.zoom(0.5, anchorOf(event));
  };
  canvas.addEventListener("wheel", (event) => {
    // The wheel alone scrolls the page. A pinch on a touchpad arrives with ctrlKey set.
    if (event.ctrlKey || event.metaKey) timeline.zoom(1.004 ** event.deltaY, anchorOf(event));
    else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) timeline.pan(event.deltaX);
    else return;
    event.preventDefault();
  }, { passive: false });

  function zoom(factor) {
    const { selected, from, width } = timeline;
    const anchor = selected && (startOf(selected) + lengthOf(selected) / 2 - from) / width;
    timeline.zoom(factor, anchor > 0 && anchor < 1 ? anchor : 0.5);
  }
  const [zoomIn, zoomOut, showAll] = [() => zoom(0.5), () => zoom(2), () => timeline.show(0, timeline.end)];
  onKeys(canvas, {
    ArrowLeft: () => timeline.move(-1, 0),
    ArrowRight: () => timeline.move(1, 0),
    ArrowUp: () => timeline.move(0, -1),
    ArrowDown: () => timeline.move(0, 1),
    "Shift+ArrowLeft": () => timeline.pan(-120),
    "Shift+ArrowRight": () => timeline.pan(120),
    Enter: () => (timeline.selected ? timeline.zoomTo(timeline.selected) : timeline.move(0, 0)),
    Escape: () => timeline.search.clear() || timeline.select(null),
    n: () => timeline.search.step(1),
    N: () => timeline.search.step(-1),
    Home: showAll,
    "+": zoomIn,
    "=": zoomIn,
    "-": zoomOut,
  });
  $("#zoom-in").onclick = zoomIn;
  $("#zoom-out").onclick = zoomOut;
  $("#zoom-all").onclick = showAll;
  $("#scroller").onscroll = () => timeline.draw();
  new ResizeObserver(() => timeline.draw()).observe(canvas);
}
