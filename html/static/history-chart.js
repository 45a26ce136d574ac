// One series over commits: values, intervals, peers, steps, and the commits without a value.
"use strict";

const MOST_GAP_MARKS = 20;
const MOST_STEP_LABELS = 12;
const STATE_MARKS = [
  [FAILED, "x", "bad"],
  [SKIPPED, "circle-open", "muted"],
  [UNMEASURED, "line-ns-open", "muted"],
];
const KIND_COLOURS = { regression: "bad", improvement: "good", platform: "warn", machine: "warn" };

/** `points` are those in view, each with its commit, its column and its best peer. */
function drawHistory({ points, series, timeline, unit, relative, alone, log }, onZoom) {
  const largest = points.reduce((most, point) => Math.max(most, Math.abs(point.value) || 0), 0);
  const [scale, unitName] = scaleOf(largest, unit);
  const scaled = (value, point) => value / (relative ? point.peer || NaN : scale);
  const x = points.map((point) => point.commit.position);
  const measured = points.filter((point) => point.state === OK);
  const peers = (alone ? [] : series.peers).map(({ name, value }, index) => ({
    name: plain(name),
    x,
    y: points.map((point) => scaled(value[point.column], point)),
    text: points.map((point) => hoverText(`${name}: ${quantity(value[point.column], unit)}`, `in the run of ${point.commit.hash}`)),
    hoverinfo: "text",
    mode: measured.length > 1 ? "lines" : "markers",
    connectgaps: true,
    marker: { color: seriesColour(index), symbol: "diamond" },
    line: { color: seriesColour(index), width: 1.5, dash: "dash", shape: "hvh" },
  }));
  const own = {
    name: "measured",
    x: measured.map((point) => point.commit.position),
    y: measured.map((point) => scaled(point.value, point)),
    text: measured.map((point) => pointText(point, timeline, unit)),
    hoverinfo: "text",
    mode: "lines+markers",
    line: { color: colour("accent"), width: measured.length > 200 ? 1 : 2 },
    marker: { size: measured.length > 200 ? 2 : 7 },
  };
  const bounds = (field) => measured.map((point) => scaled(point[field], point));
  const edge = { x: own.x, mode: "lines", line: { width: 0 }, hoverinfo: "skip", connectgaps: true, legendgroup: "band" };
  const band = !measured.some((point) => point.high > point.low) ? [] : [
    { ...edge, y: bounds("low"), showlegend: false },
    { ...edge, y: bounds("high"), name: "99% interval", fill: "tonexty", fillcolor: colour("band") },
  ];
  const strip = stateTraces(points, timeline, unit);
  const title = relative ? "÷ best peer (lower is better)" : unitName || unit;
  const pad = Math.max(0.5, (x.at(-1) - x[0]) / 100);
  const ticks = spacedTicks(points, byId("history-section").clientWidth / 95);
  const inView = (position) => x[0] < position && position <= x.at(-1);
  const steps = series.changes
    .map((change) => ({ ...change, from: timeline.commits[change.before].position, to: timeline.commits[change.after].position }))
    .filter((step) => inView(step.to));
  const events = timeline.events.filter((event) => inView(event.position));

  return draw("history", [own, ...band, ...peers, ...strip, ...eventTraces(events)], {
    xaxis: axis("", {
      range: [x[0] - pad, x.at(-1) + pad],
      tickvals: ticks.map((point) => point.commit.position),
      ticktext: ticks.map((point) => `${plain(point.commit.hash)}<br>${point.commit.date.slice(0, 10)}`),
      tickangle: 0,
      showgrid: false,
      anchor: "y2",
    }),
    yaxis: {
      ...(log ? logAxis : linearAxis)(title, [own, ...band, ...peers].flatMap((trace) => trace.y)),
      domain: [0.07, 1],
      fixedrange: true,
    },
    yaxis2: { domain: [0, 0.06], range: [-1, 1], visible: false, fixedrange: true },
    shapes: steps.map(stepShape),
    annotations: steps.slice(-MOST_STEP_LABELS).map(stepLabel),
  }, {
    plotly_relayout: (change) => {
      if ("xaxis.range[0]" in change) onZoom([change["xaxis.range[0]"], change["xaxis.range[1]"]]);
      else if (change["xaxis.autorange"]) onZoom(null);
    },
  });
}

function pointText(point, timeline, unit) {
  const { hash, subject, author, date } = point.commit;
  const interval = point.high > point.low ? ` (${quantity(point.low, unit)} to ${quantity(point.high, unit)})` : "";
  const value = point.state === OK ? quantity(point.value, unit) + interval : STATE_LABELS[point.state];
  const share = Number.isFinite(point.value / point.peer) && `${times(point.value / point.peer)} the best peer's`;
  return hoverText(value, share, timeline.notes[point.note], `${hash} ${subject}`, `${author}, ${date}`, timeline.runs[point.run]);
}

/** Points without a value go on a strip below the axis, where none can be taken for a zero. */
function stateTraces(points, timeline, unit) {
  const marks = points.map((point) => ({ point, state: point.state, x: point.commit.position }));
  for (let index = 1; index < points.length; index++) {
    const [start, end] = [points[index - 1].commit, points[index].commit];
    const missing = end.position - start.position - 1;
    const count = Math.min(missing, MOST_GAP_MARKS, Math.ceil(2000 / points.length));
    const text = hoverText(`${missing} never measured`, `between ${start.hash} and ${end.hash}`);
    for (let mark = 1; mark <= count; mark++) {
      marks.push({ state: UNMEASURED, x: start.position + ((missing + 1) * mark) / (count + 1), text });
    }
  }
  return STATE_MARKS.flatMap(([state, symbol, tone]) => {
    const found = marks.filter((mark) => mark.state === state);
    const text = found.map((mark) => mark.text ?? pointText(mark.point, timeline, unit));
    return stripTrace(STATE_LABELS[state], found.map((mark) => mark.x), text, symbol, tone);
  });
}

function eventTraces(events) {
  const text = events.map((event) => hoverText(event.text));
  return stripTrace("new card or software", events.map((event) => event.position - 0.5), text, "triangle-up", "warn");
}

function stripTrace(name, x, text, symbol, tone) {
  const marker = { symbol, size: 9, color: colour(tone) };
  return x.length ? [{ name, x, y: x.map(() => 0), yaxis: "y2", text, hoverinfo: "text", mode: "markers", marker }] : [];
}

function spacedTicks(points, most) {
  const gap = (points.at(-1).commit.position - points[0].commit.position + 1) / most;
  const ticks = [];
  for (const point of points) {
    if (!ticks.length || point.commit.position - ticks.at(-1).commit.position >= gap) ticks.push(point);
  }
  return ticks;
}

function stepShape({ from, to, kind }) {
  const tone = colour(KIND_COLOURS[kind]);
  const place = { x0: from + 0.5, x1: to - 0.5, yref: "paper", y0: 0.07, y1: 1, layer: "below" };
  return to - from > 1
    ? { ...place, type: "rect", fillcolor: tone, opacity: 0.2, line: { color: tone, width: 1 } }
    : { ...place, type: "line", line: { color: tone, width: 1.2, dash: "dot" } };
}

function stepLabel({ from, to, kind, size, explanation }, index) {
  const blamed = kind === "regression" || kind === "improvement";
  return {
    x: (from + to) / 2,
    yref: "paper",
    y: 1,
    yanchor: "top",
    yshift: -20 * (index % 3),
    text: blamed ? size : `${size} ${kind}`,
    hovertext: hoverText(kind, ...explanation),
    showarrow: false,
    bgcolor: colour("page"),
    font: { color: colour(KIND_COLOURS[kind]), weight: 700 },
  };
}
