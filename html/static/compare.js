// The compare page. Its address holds card_a, a, card_b, b, filter and changed.
"use strict";

const COLUMNS = [
  ["Series", "full"], ["A", "number"], ["B", "number"], ["B ÷ A", "number"],
  ["A over its best peer", "number"], ["B over its best peer", "number"],
];

/** `pickDefault` chooses among the card's commits when the address names none. */
async function loadSide(name, catalog, view, problems, pickDefault) {
  const { tracks, commitsPerFile } = catalog;
  const track = choose(tracks, (item) => item.label, view.get(`card_${name}`), tracks[0], "card", problems);
  const timeline = await load(`${track.folder}/timeline`);
  const { commits } = timeline;
  const commit = choose(commits, (item) => item.hash, view.get(name), pickDefault(track, commits), "measured commit", problems);
  const column = commits.indexOf(commit);
  const points = (await load(`${track.folder}/commits${Math.floor(column / commitsPerFile)}`))[column % commitsPerFile];
  const platforms = [...new Set([points.run].flat().map((run) => timeline.runs[run]).filter(Boolean))].sort().join("; ");
  fillSelect(`card_${name}`, tracks.map(({ label }) => [label, label]), track.label);
  fillSelect(name, commitOptions(commits), commit.hash);
  byId(`about_${name}`).replaceChildren([commit.author, commit.date].filter(Boolean).join(", "), element("br"), platforms);
  return { track, commit, points, platforms, notes: timeline.notes };
}

function verdictOf(a, b, threshold) {
  if (a.state !== OK || b.state !== OK) return a.state === b.state ? "alike" : "with another outcome";
  if (b.value - a.value > threshold * Math.abs(a.value) && b.low > a.high) return "worse";
  if (a.value - b.value > threshold * Math.abs(b.value) && a.low > b.high) return "better";
  return "alike";
}

async function renderCompare(view, problems) {
  const catalog = await load("catalog");
  if (!catalog.tracks.length) throw new Error("No commit has results.");
  const b = await loadSide("b", catalog, view, problems, (_, commits) => (
    (view.get("card_a") !== view.get("card_b") && commits.find(({ hash }) => hash === view.get("a"))) || commits.at(-1)));
  // On B's card, the commit before B. On another card, B's own commit.
  const a = await loadSide("a", catalog, view, problems, (track, commits) => {
    const index = commits.findIndex(({ hash }) => hash === b.commit.hash);
    return track === b.track ? commits[Math.max(index - 1, 0)] : commits.at(index);
  });
  const filter = view.get("filter") ?? "";
  if (document.activeElement !== byId("filter")) byId("filter").value = filter;
  byId("changed").checked = view.has("changed");

  const tally = new Map([["better", 0], ["worse", 0], ["alike", 0]]);
  const rows = [];
  let nextRow = 0;
  for (const { name, unit, shapes, kind, threshold, higherIsBetter } of catalog.benchmarks) {
    const group = [];
    for (const shape of shapes) {
      const row = nextRow++;
      const points = [a, b].map((side) => pointAt(side.points, row));
      if (!`${name} ${shape}`.toLowerCase().includes(filter.toLowerCase())) continue;
      const verdict = verdictOf(...(higherIsBetter ? [...points].reverse() : points), threshold);
      tally.set(verdict, (tally.get(verdict) ?? 0) + 1);
      if (view.has("changed") && verdict === "alike") continue;
      const link = `benchmark.html#${new URLSearchParams({ name, shape, card: b.track.label })}`;
      const ratio = points[1].value / points[0].value;
      const arrow = { better: higherIsBetter ? "▲ " : "▼ ", worse: higherIsBetter ? "▼ " : "▲ " }[verdict];
      group.push([
        element(b.track.onBranch ? "a" : "span", b.track.onBranch ? { href: link } : {}, shape || name),
        ...[a, b].map((side, index) => valueOrState(points[index], unit, side.notes[points[index].note])),
        element("span", arrow ? { class: verdict } : {}, arrow ?? "", Number.isFinite(ratio) ? ratio.toFixed(3) : "–"),
        ...[a, b].map((side, index) => (kind === "time" ? times(side.points.peer[row] / points[index].value) : "")),
      ]);
    }
    if (group.length) rows.push(name, ...group);
  }
  byId("tally").textContent = `B against A: ${[...tally].map(([verdict, count]) => `${count} ${verdict}`).join(", ")}.`;
  byId("platform").hidden = a.platforms === b.platforms && a.track.machine === b.track.machine;
  byId("table").replaceChildren(table(COLUMNS, rows));
  byId("controls").hidden = byId("view").hidden = false;
}

/** Both sides as they are shown, so that a link keeps its meaning when more commits are measured. */
function sides() {
  return Object.fromEntries(["card_a", "a", "card_b", "b"].map((id) => [id, byId(id).value]));
}

for (const side of ["a", "b"]) {
  byId(side).addEventListener("change", () => changeView(sides()));
  byId(`card_${side}`).addEventListener("change", () => changeView({ ...sides(), [side]: null }));
}
byId("changed").addEventListener("change", ({ target }) => changeView({ ...sides(), changed: target.checked ? "1" : null }));
// Typing should not fill the browser's history.
byId("filter").addEventListener("input", ({ target }) => location.replace(viewLink({ ...sides(), filter: target.value || null })));
byId("swap").addEventListener("click", () => {
  const now = sides();
  changeView({ card_a: now.card_b, a: now.b, card_b: now.card_a, b: now.a });
});
startPage(renderCompare);
