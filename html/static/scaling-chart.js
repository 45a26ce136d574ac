// One benchmark's current values over its shapes, beside its peers.
"use strict";

/** `readings` are the current ones, each with its shape. */
function drawScaling(readings, unit) {
  const measured = readings.filter((reading) => reading.state === OK);
  if (measured.length < 2) {
    byId("scaling").hidden = true;
    return undefined;
  }
  // Shapes go on an axis of work where each declares a different amount, and are listed otherwise.
  const byMatmul = measured.every((reading) => reading.roof && reading.roof.bound !== "memory");
  const work = (reading) => reading.roof?.[byMatmul ? "flops" : "bytes_moved"];
  const sized = measured.every(work) && new Set(measured.map(work)).size === measured.length;
  if (sized) measured.sort((first, second) => work(first) - work(second));
  const x = measured.map((reading, index) => (sized ? work(reading) : index));
  const [scale, unitName] = scaleOf(Math.min(...measured.map((reading) => reading.value)), unit);

  const trace = (name, valueOf, tone, dash) => ({
    name: plain(name),
    x,
    y: measured.map((reading) => valueOf(reading) / scale),
    text: measured.map((reading) => hoverText(`${name}: ${quantity(valueOf(reading), unit)}`, reading.shape)),
    hoverinfo: "text",
    mode: sized ? "lines+markers" : "markers",
    line: { color: tone, dash, width: dash === "solid" ? 2 : 1.5 },
    marker: { color: tone, size: sized ? 6 : 11, symbol: dash === "solid" ? "circle" : "diamond-open" },
  });
  const traces = [
    trace("measured", (reading) => reading.value, colour("accent"), "solid"),
    ...peerNamesOf(measured).map((name, index) => trace(name, (reading) => new Map(reading.peers).get(name), seriesColour(index), "dash")),
  ];
  if (measured.some((reading) => reading.roof)) {
    traces.push(trace("roofline", (reading) => reading.roof?.least_seconds, colour("muted"), "dot"));
  }
  const values = traces.flatMap(({ y }) => y);
  const title = unitName || unit;
  const spread = Math.max(...values.filter(Number.isFinite)) / Math.min(...values.filter(Number.isFinite));
  const labels = measured.map((reading) => plain(reading.shape).replaceAll(" ", "<br>"));
  return draw("scaling", traces, {
    xaxis: sized
      ? axis(byMatmul ? "FLOPs" : "bytes moved", { type: "log", dtick: 1, exponentformat: "SI" })
      : axis("", { type: "linear", tickvals: x, ticktext: labels, range: [-0.5, x.length - 0.5], showgrid: false }),
    yaxis: spread > 10 && spread < Infinity ? logAxis(title, values) : axis(title, { type: "linear", rangemode: "tozero", exponentformat: "e" }),
  });
}
