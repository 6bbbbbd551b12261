// What every page has around its sections: the embedded data, the theme, the header and the warnings.

const THEME_KEY = "profd-theme";

/** A browser may refuse a file its storage. The choice then lasts only until the page is left. */
function withStorage(use) {
  try {
    return use(localStorage);
  } catch {
    return null;
  }
}

function setUpThemeButton(redraw) {
  const prefersDark = matchMedia("(prefers-color-scheme: dark)");
  const { style } = document.documentElement;
  prefersDark.onchange = redraw;
  $("#theme").onclick = () => {
    const dark = style.colorScheme ? style.colorScheme === "dark" : prefersDark.matches;
    style.colorScheme = dark ? "light" : "dark";
    withStorage((storage) => storage.setItem(THEME_KEY, style.colorScheme));
    redraw();
  };
}

/** Applies the chosen theme, and decompresses the page's data. */
function loadData() {
  document.documentElement.style.colorScheme = withStorage((storage) => storage.getItem(THEME_KEY)) ?? "";
  const unpacked = new Blob([decodeEmbedded("#report-data")]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(unpacked).json();
}

function showFrame({ title, subject, command = "", warnings }) {
  document.title = title;
  $("#subject").textContent = subject;
  $("#command").textContent = $("#command").title = command;
  warnings.forEach((warning) => notice(`Warning: ${warning}`));
  $("main").hidden = false;
  addEventListener("scroll", hideTip);
}
