// The benchmark page. Its address holds name, shape, card, from, to, relative, alone and log.
"use strict";

let shown = null;

async function renderBenchmark(view, problems) {
  const catalog = await load("catalog");
  const tracks = catalog.tracks.filter((track) => track.onBranch);
  const benchmarks = catalog.benchmarks.filter((benchmark) => benchmark.shapes.length);
  if (!tracks.length || !benchmarks.length) throw new Error("No commit of the published branches has results.");
  const firstTiming = benchmarks.find((benchmark) => benchmark.kind === "time") ?? benchmarks[0];
  const benchmark = choose(benchmarks, (item) => item.name, view.get("name"), firstTiming, "benchmark", problems);
  const track = choose(tracks, (item) => item.label, view.get("card"), tracks[0], "card", problems);
  const shape = choose(benchmark.shapes, String, view.get("shape"), benchmark.shapes[0], "shape", problems);
  const [timeline, everySeries] = await Promise.all([load(`${track.folder}/timeline`), load(`${track.folder}/${benchmark.file}`)]);
  const series = everySeries[benchmark.shapes.indexOf(shape)];
  const { commits } = timeline;
  const column = (name, fallback) => commits.indexOf(
    choose(commits, (commit) => commit.hash, view.get(name), fallback, "measured commit", problems));
  const [first, last] = [column("from", commits[0]), column("to", commits.at(-1))].sort((a, b) => a - b);
  const points = commits.slice(first, last + 1).map((commit, offset) => {
    const peers = series.peers.map(({ value }) => value[first + offset]).filter(Number.isFinite);
    const peer = peers.length ? Math.min(...peers) : NaN;
    return { ...pointAt(series, first + offset), commit, column: first + offset, peer };
  });
  const { unit } = benchmark;
  const hasPeers = series.peers.length > 0;
  const [relative, alone, log] = [hasPeers && view.has("relative"), view.has("alone"), view.has("log")];
  shown = { benchmarks, shape, points, series, timeline, unit, relative, alone, log };

  fillSelect("name", benchmarks.map(({ name }) => [name, name]), benchmark.name);
  fillSelect("shape", benchmark.shapes.map((text) => [text, text || "no parameters"]), shape);
  fillSelect("card", tracks.map(({ label }) => [label, label]), track.label);
  fillSelect("from", commitOptions(commits), commits[first].hash);
  fillSelect("to", commitOptions(commits), commits[last].hash);
  Object.assign(byId("relative"), { checked: relative, disabled: !hasPeers });
  Object.assign(byId("alone"), { checked: alone, disabled: !hasPeers });
  byId("log").checked = log;
  const breakable = benchmark.name.split(/(?<=\.)/).flatMap((part) => [part, element("wbr")]);
  byId("heading").replaceChildren(...breakable, element("span", { class: "shape" }, shape));
  document.title = `${benchmark.name} ${shape}`;
  byId("source").textContent = catalog.sources[benchmark.source] || "asv recorded no source.";
  const readings = everySeries.map(({ now }, index) => ({ ...now, shape: benchmark.shapes[index] }));
  showCurrent(series.now, unit);
  showSteps(series.changes, commits);
  showShapes(readings, unit);
  if (typeof Plotly === "undefined") byId("points-section").open = true;
  showPoints();
  byId("controls").hidden = byId("view").hidden = false;
  await drawHistory(shown, zoomTo);
  await drawScaling(readings, unit);
}

function showCurrent(now, unit) {
  const figures = [
    [now.commit ? `at ${now.commit}` : "now", valueOrState(now, unit, now.note)],
    [`over ${now.bestPeer}`, times(now.speedup)],
    ["of the roofline", percent(now.share)],
  ];
  byId("figures").replaceChildren(...figures.filter(([, value]) => value).map(
    ([label, value]) => element("div", {}, element("dt", {}, label), element("dd", {}, value))));
  const absent = now.unsupported.map(([name, reason]) => `No value for the peer ${name}: ${reason}`);
  byId("remarks").textContent = [now.note, ...absent].filter(Boolean).join(" · ");
}

function showSteps(changes, commits) {
  const steps = changes.map((change) => {
    const [before, after] = [commits[change.before], commits[change.after]];
    const blamed = change.kind === "regression" || change.kind === "improvement";
    const single = blamed && after.position - before.position === 1;
    const kind = change.open && blamed ? "open regression" : change.kind;
    return element("div", { class: `change ${change.kind}` },
      element("div", {}, element("a", { class: "size", href: change.link }, change.size), element("small", {}, change.levels)),
      element("div", {},
        element("a", { href: change.link }, single ? `${after.hash} ${after.subject}` : `${before.hash}..${after.hash}`),
        element("span", { class: "muted" }, ` · ${kind}`),
        element("ul", { class: "causes" }, ...change.explanation.map((line) => element("li", {}, line)))));
  });
  const none = element("p", { class: "muted" }, "No step stands out from the noise.");
  byId("steps").replaceChildren(...(steps.length ? steps.reverse() : [none]));
}

function showShapes(readings, unit) {
  const peerNames = peerNamesOf(readings);
  const derived = [["Over the best peer", "speedup", times], ["Share of roofline", "share", percent]]
    .filter(([, field]) => readings.some((reading) => reading[field] !== null));
  const headings = ["Now", ...peerNames, ...derived.map(([label]) => label)];
  const rows = readings.map((reading) => [
    element("a", { href: viewLink({ shape: reading.shape }) }, reading.shape || "no parameters"),
    valueOrState(reading, unit, reading.note),
    ...peerNames.map((name) => quantity(new Map(reading.peers).get(name), unit)),
    ...derived.map(([, field, format]) => format(reading[field])),
  ]);
  byId("shapes").replaceChildren(table([["Shape", "full"], ...headings.map((label) => [label, "number"])], rows));
}

/** Built only while it is open: a long history has thousands of rows. */
function showPoints() {
  if (!byId("points-section").open) return;
  const { points, timeline, unit } = shown;
  const columns = [["Commit", "full"], ["Value", "number"], ["99% interval", "number"], ["Best peer", "number"], ["Note", "full"]];
  byId("points").replaceChildren(table(columns, points.map((point) => [
    element("span", {}, `${point.commit.hash} ${point.commit.subject}`, element("small", {}, `${point.commit.author}, ${point.commit.date}`)),
    valueOrState(point, unit),
    point.high > point.low ? `${quantity(point.low, unit)} to ${quantity(point.high, unit)}` : "–",
    quantity(point.peer, unit),
    timeline.notes[point.note] ?? "",
  ]).reverse()));
}

/** `range` is a pair of positions on the branch, or null for everything. */
function zoomTo(range) {
  if (!range) return changeView({ from: null, to: null });
  const inside = shown.timeline.commits.filter(({ position }) => range[0] <= position && position <= range[1]);
  return inside.length ? changeView({ from: inside[0].hash, to: inside.at(-1).hash }) : undefined;
}

byId("name").addEventListener("change", ({ target }) => {
  const { shapes } = shown.benchmarks.find(({ name }) => name === target.value);
  changeView({ name: target.value, shape: shapes.includes(shown.shape) ? shown.shape : null });
});
byId("card").addEventListener("change", ({ target }) => changeView({ card: target.value, from: null, to: null }));
for (const id of ["shape", "from", "to"]) {
  byId(id).addEventListener("change", ({ target }) => changeView({ [id]: target.value }));
}
for (const id of ["relative", "alone", "log"]) {
  byId(id).addEventListener("change", ({ target }) => changeView({ [id]: target.checked ? "1" : null }));
}
byId("all").addEventListener("click", () => zoomTo(null));
byId("points-section").addEventListener("toggle", showPoints);
startPage(renderBenchmark);
