// Hands the full trace to Perfetto, or to the user as a file.

const PERFETTO = "https://ui.perfetto.dev";
const PATIENCE_MS = 20_000;

function openInPerfetto(title) {
  const viewer = open(PERFETTO);
  const otherwise = `Use "Save trace", and open that file at ${PERFETTO}.`;
  if (!viewer) return notice(`The browser blocked the new window. ${otherwise}`);
  // Perfetto answers a PING once it has loaded. The trace goes to that window, and to no server.
  const pinging = setInterval(() => viewer.postMessage("PING", PERFETTO), 100);
  const waiting = setTimeout(() => {
    stop();
    notice(`Perfetto did not answer. ${otherwise}`);
  }, PATIENCE_MS);

  function stop() {
    clearInterval(pinging);
    clearTimeout(waiting);
    removeEventListener("message", answered);
  }

  function answered({ source, data }) {
    if (source !== viewer || data !== "PONG") return;
    stop();
    const { buffer } = embedded("#trace-data");
    viewer.postMessage({ perfetto: { buffer, title, fileName: `${title}.json.gz` } }, PERFETTO);
  }

  addEventListener("message", answered);
}

function offerTrace({ name }) {
  if (!$("#trace-data").firstChild) {
    $("#left-out").append(" For Perfetto, run: ", element("code", {}, "profctl export SOURCE -o trace.pftrace"));
    return;
  }
  $("#save").hidden = $("#perfetto").hidden = false;
  $("#perfetto").onclick = () => openInPerfetto(name);
  $("#save").onclick = () => {
    const href = URL.createObjectURL(new Blob([embedded("#trace-data")], { type: "application/gzip" }));
    element("a", { href, download: `${name}.json.gz` }).click();
  };
}
