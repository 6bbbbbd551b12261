// The buttons that open the full trace in Perfetto, or save it as a file.

const PERFETTO = "https://ui.perfetto.dev";
const PERFETTO_TIMEOUT_MS = 20_000;

function openInPerfetto(title) {
  const viewer = open(PERFETTO);
  const fallback = `Use "Save trace", and open that file at ${PERFETTO}.`;
  if (!viewer) return notice(`The browser blocked the new window. ${fallback}`);
  // Perfetto answers a PING once it has loaded. The trace goes to that window, and to no server.
  const pingTimer = setInterval(() => viewer.postMessage("PING", PERFETTO), 100);
  const timeoutTimer = setTimeout(() => {
    stop();
    notice(`Perfetto did not answer. ${fallback}`);
  }, PERFETTO_TIMEOUT_MS);

  function stop() {
    clearInterval(pingTimer);
    clearTimeout(timeoutTimer);
    removeEventListener("message", onMessage);
  }

  function onMessage({ source, data }) {
    if (source !== viewer || data !== "PONG") return;
    stop();
    const { buffer } = decodeEmbedded("#trace-data");
    viewer.postMessage({ perfetto: { buffer, title, fileName: `${title}.json.gz` } }, PERFETTO);
  }

  addEventListener("message", onMessage);
}

function setUpTraceButtons({ name }) {
  if (!$("#trace-data").firstChild) {
    $("#left-out").append(" For Perfetto, run: ", element("code", {}, "profctl export SOURCE -o trace.pftrace"));
    return;
  }
  $("#save").hidden = $("#perfetto").hidden = false;
  $("#perfetto").onclick = () => openInPerfetto(name);
  $("#save").onclick = () => {
    const href = URL.createObjectURL(new Blob([decodeEmbedded("#trace-data")], { type: "application/gzip" }));
    element("a", { href, download: `${name}.json.gz` }).click();
  };
}
