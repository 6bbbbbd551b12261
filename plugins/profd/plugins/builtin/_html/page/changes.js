// The rows in which a comparison and a history show what has changed.

const toneOf = (isBetter) => (isBetter ? "better" : "worse");

const tagsOf = (tag, ...facts) => element("div", { className: "tags" },
  element("span", { className: "tag" }, tag), element("span", { className: "saves" }, facts.filter(Boolean).join(" · ")));

const changeRow = (tone, left, right) => element("div", { className: `change ${tone}` }, element("div", {}, ...left), element("div", {}, ...right));

/** The first side's bar above the second's. A side that has no value has no bar. */
function pairedBars({ values, figures }, longest, sides) {
  const grid = element("div", { className: "bars" });
  sides.forEach(({ letter, className }, at) => {
    const parts = values[at] ? segments({ [className]: 1 }) : [];
    addBar(grid, [letter], parts, values[at] / (longest || 1), figures[at] ?? "not recorded");
  });
  return grid;
}
