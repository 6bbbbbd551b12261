// Helpers that the other scripts share. Text enters the page only as text nodes, never as markup.

const $ = (selector) => document.querySelector(selector);
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const largest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), 0);
const count = (number) => number.toLocaleString("en");
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const percent = (share) => `${(100 * share).toFixed(share < 0.0995 ? 1 : 0)}%`;

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const finishedSteps = (steps) => steps.filter(({ finished }) => finished);
const slowest = (steps) => steps.reduce((a, b) => (b.duration_ms > a.duration_ms ? b : a));

/** A place without its file's folders. */
const shortPlace = (where) => where.replace(/ \((?:[^()]*\/)([^/]*:\d+)\)$/, " ($1)");

/** Kernels' names begin alike, and differ only after their return type and namespaces. */
const shortKernel = (name) => name.replace(/^void /, "").replace(/(?:\(anonymous namespace\)|\b\w+)::/g, "");

/** The children for a sentence that has `code` in it. */
const prose = (text) => text.split(/`([^`]+)`/).map((part, at) => (at % 2 ? element("code", {}, part) : part));

const link = (onclick, ...children) => element("button", { className: "link", onclick }, ...children);

const swatch = (colour, name) => element("span", {}, element("i", { style: { background: `var(--${colour})` } }), name);

function reveal(section) {
  hideTip();
  section.scrollIntoView({ block: "nearest" });
}

/** A "Show more" button may hide itself. The keyboard goes on from the first thing that it has added. */
function focusOn(node) {
  const target = node.querySelector("button") ?? Object.assign(node, { tabIndex: -1 });
  target.focus();
}

/** Calls the action of a pressed key, such as "Enter" or "Shift+ArrowLeft", in place of the browser's. */
function onKeys(node, actions) {
  node.addEventListener("keydown", (event) => {
    const action = (event.shiftKey && actions[`Shift+${event.key}`]) || actions[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  });
}

function element(tag, { style = {}, ...properties } = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const [name, value] of Object.entries(style)) node.style.setProperty(name, value);
  node.append(...children);
  return node;
}

function scaled(value, base, units) {
  let at = 0;
  for (; value >= base - 0.5 && at < units.length - 1; at++) value /= base;
  return `${value >= 999.5 ? value.toFixed(0) : Number(value.toPrecision(3))} ${units[at]}`;
}

const time = (microseconds) => scaled(microseconds, 1000, ["µs", "ms", "s"]);
const seconds = (length) => (length < 120 ? time(length * 1e6) : scaled(length / 60, 60, ["min", "h"]));
const bytes = (size) => scaled(size, 1024, ["B", "KB", "MB", "GB"]);
const flopRate = (rate) => `${scaled(rate, 1000, ["", "k", "M", "G", "T", "P"])}FLOP/s`;
const byteRate = (rate) => `${scaled(rate, 1000, ["", "k", "M", "G", "T"])}B/s`;

/** The distance between an axis's ticks: 1, 2 or 5 times a power of ten, and at least `minimum`. */
function tickSpacing(minimum) {
  const power = 10 ** Math.floor(Math.log10(minimum));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= minimum);
}

/** The lines of a chart's vertical axis, and the values at its top and its bottom. */
function gridLines(maximum, format, { unit = 1, minimum = 0 } = {}) {
  const range = Math.max(maximum - minimum, Math.abs(maximum) / 1e3) || 1;
  const tick = tickSpacing(range / unit / 5) * unit;
  const first = Math.floor(minimum / tick);
  const ticks = Math.ceil((minimum + range) / tick) - first;
  const lines = Array.from({ length: ticks + 1 }, (_, at) =>
    element("div", { className: "rule", style: { bottom: `${(100 * at) / ticks}%` } }, element("span", {}, first + at ? format((first + at) * tick) : "0")));
  return [lines, tick * (first + ticks), tick * first];
}

function showTip(event, text) {
  const tip = $("#tip");
  tip.hidden = !text || event.pointerType === "touch";
  if (tip.hidden) return;
  tip.textContent = text;
  tip.style.left = tip.style.top = "0";
  const { offsetWidth: width, offsetHeight: height } = tip;
  const below = event.clientY + 16;
  tip.style.left = `${Math.max(Math.min(event.clientX + 14, innerWidth - width - 20), 0)}px`;
  tip.style.top = `${below + height < innerHeight ? below : event.clientY - height - 10}px`;
}

function hideTip() {
  $("#tip").hidden = true;
}

function withTip(node, text) {
  node.onpointermove = (event) => showTip(event, text);
  node.onpointerleave = hideTip;
  return node;
}

function notice(text) {
  $("#notices").append(element("p", { className: "notice" }, ...prose(text)));
}

function decodeEmbedded(id) {
  const text = atob($(id).textContent);
  const content = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) content[at] = text.charCodeAt(at);
  return content;
}

/** Offers the items that are `usable`, and chooses `first` if it is one of them. */
function fillSelect(select, items, first, choose, usable = () => true) {
  items.forEach((item, index) => usable(index) && select.add(new Option(item.label, index)));
  select.hidden = items.length < 2;
  if (usable(first)) select.value = first;
  select.onchange = () => choose(Number(select.value));
  if (select.length) select.onchange();
}
