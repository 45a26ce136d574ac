// Each card's kernels under its ceilings.
"use strict";

const TERA = 1e12;
const SYMBOLS = ["circle", "square", "diamond", "triangle-up", "cross"];

function drawRoofline({ id, bandwidth, matmul, points }) {
  const intensity = (point) => point.roof.flops / point.roof.bytes_moved;
  const rates = Object.entries(matmul).sort((first, second) => second[1] - first[1]);
  const landmarks = [...points.map(intensity), ...rates.map(([, rate]) => rate / bandwidth)];
  if (!landmarks.length) return undefined;
  const [left, right] = [Math.min(...landmarks) / 2, Math.max(...landmarks) * 6];
  const ridge = rates.length ? rates[0][1] / bandwidth : right;
  const ceiling = (text, x, flops, width) => ({
    x, y: flops.map((rate) => rate / TERA), text: hoverText(text), hoverinfo: "text",
    mode: "lines", line: { color: colour("muted"), width }, showlegend: false,
  });
  const ceilings = [
    ceiling("copy", [left, ridge], [left * bandwidth, ridge * bandwidth], 2),
    ...rates.map(([dtype, rate], index) => ceiling(`${dtype} matmul`, [rate / bandwidth, right], [rate, rate], index ? 1 : 2)),
  ];
  const names = [...new Set(points.map((point) => point.kernel))];
  const kernels = names.map((name, index) => {
    const own = points.filter((point) => point.kernel === name);
    return {
      name: plain(name),
      x: own.map(intensity),
      y: own.map((point) => point.roof.flops / point.value / TERA),
      text: own.map((point) => hoverText(point.name, `${quantity(point.value, "seconds")}, ${percent(point.share)} of the roofline`)),
      customdata: own.map((point) => point.link),
      hoverinfo: "text",
      mode: "markers",
      marker: { size: 9, opacity: 0.85, color: seriesColour(index), symbol: SYMBOLS[index % SYMBOLS.length] },
    };
  });
  const traces = [...ceilings, ...kernels];
  const label = (lines, x, flops, xanchor, yanchor) => ({
    text: hoverText(...lines), align: "right", x: Math.log10(x), y: Math.log10(flops / TERA), xanchor, yanchor, showarrow: false,
  });
  // The matmul ceilings lie too close together for a label each.
  const labels = [label(["copy rate"], Math.sqrt(left * ridge), Math.sqrt(left * ridge) * bandwidth, "right", "bottom")];
  if (rates.length) labels.push(label([rates[0][0]], right, rates[0][1], "right", "bottom"));
  if (rates.length > 1) {
    labels.push(label(rates.slice(1).map(([dtype]) => dtype), right, rates.at(-1)[1], "right", "top"));
  }
  return draw(`chart-${id}`, traces, {
    xaxis: { ...logAxis("FLOPs per byte", [left, right]), range: [left, right].map(Math.log10) },
    yaxis: logAxis("TFLOP/s", traces.flatMap(({ y }) => y)),
    annotations: labels,
  }, {
    plotly_click: ({ points: [{ customdata }] }) => customdata && location.assign(customdata),
  });
}

startPage(async () => {
  for (const card of await load("roofline")) await drawRoofline(card);
});
