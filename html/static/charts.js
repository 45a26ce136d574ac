// Draws with plotly in the page's colours, or says that plotly is missing.
"use strict";

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

function seriesColour(index) {
  const colours = colour("series").split(",");
  return colours[index % colours.length].trim();
}

/** Escapes text, since plotly interprets tags in any text that it is given. */
function plain(text) {
  return String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

/** Wrapped, since plotly drops a label that is wider than its chart. */
function hoverText(...lines) {
  const pieces = new RegExp(`\\S.{0,${innerWidth < 600 ? 36 : 72}}(?=\\s|$)|\\S{1,36}`, "gu");
  return lines.filter(Boolean).flatMap((line) => line.match(pieces) ?? []).map(plain).join("<br>");
}

function axis(title, settings = {}) {
  const line = colour("line");
  const text = plain(title);
  return { title: { text, standoff: 8 }, gridcolor: line, linecolor: line, zeroline: false, automargin: true, ...settings };
}

/** An axis that spans at least a tenth of its largest value, so that a flat series looks flat. */
function linearAxis(title, values) {
  const finite = values.filter(Number.isFinite);
  const [low, high] = [Math.min, Math.max].map((pick) => finite.reduce((a, b) => pick(a, b), finite[0] ?? 0));
  const reach = 0.58 * (Math.max(high - low, Math.abs(high) / 10) || 1);
  const middle = (low + high) / 2;
  const range = [low > 0 ? Math.max(middle - reach, 0) : middle - reach, middle + reach];
  return axis(title, { type: "linear", range, exponentformat: "e", minexponent: 5 });
}

/** Ticks at 1, 2 and 5, written out. plotly's own ticks would show bare digits. */
function logAxis(title, values, label = String) {
  const positive = values.filter((value) => value > 0 && Number.isFinite(value));
  const [low, high] = [Math.min, Math.max].map((pick) => Math.log10(positive.reduce((a, b) => pick(a, b), positive[0])));
  if (!(high - low >= 0.7)) return axis(title, { type: "log", tickformat: ".3~g" });
  const tickvals = [];
  for (let power = Math.floor(low) - 1; power <= high + 1; power++) {
    tickvals.push(...(high - low > 2.5 ? [1] : [1, 2, 5]).map((digit) => Number(`${digit}e${power}`)));
  }
  return axis(title, { type: "log", tickvals, ticktext: tickvals.map(label) });
}

/** `listeners` maps plotly's event names to functions. */
async function draw(id, traces, layout, listeners = {}) {
  const chart = byId(id);
  const missing = typeof Plotly === "undefined";
  document.querySelector(".no-library").hidden = !missing;
  chart.hidden = missing;
  if (missing) return;
  await Plotly.react(chart, traces, {
    paper_bgcolor: colour("page"),
    plot_bgcolor: colour("page"),
    font: { family: "system-ui, sans-serif", size: 12, color: colour("muted") },
    margin: { l: 10, r: 10, t: 10, b: 10 },
    showlegend: true,
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom", traceorder: "normal", font: { color: colour("text") } },
    hovermode: "closest",
    hoverlabel: { align: "left", bgcolor: colour("panel"), bordercolor: colour("line"), font: { color: colour("text") } },
    // A finger on the chart should scroll the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    ...layout,
  }, { responsive: true, displayModeBar: false, showTips: false, doubleClick: "autosize" });
  for (const [name, listener] of Object.entries(listeners)) {
    chart.removeAllListeners(name);
    chart.on(name, listener);
  }
}
