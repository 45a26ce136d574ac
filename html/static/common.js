// What the interactive pages share: data files, the view's address, and elements built without markup.
"use strict";

const [OK, FAILED, SKIPPED, UNMEASURED] = [0, 1, 2, 3];
const STATE_LABELS = ["ok", "failed", "skipped", "never measured"];
const STATE_CLASSES = ["ok", "failed", "skipped", "unmeasured"];
const SCALES = {
  seconds: [[1, "s"], [1e-3, "ms"], [1e-6, "µs"], [1e-9, "ns"]],
  bytes: [[2 ** 30, "GiB"], [2 ** 20, "MiB"], [2 ** 10, "KiB"], [1, "B"]],
};

const byId = (id) => document.getElementById(id);
const arrived = new Map();
const requested = new Map();

/** Every file under data/ calls this. */
function reportData(name, data) {
  arrived.set(name, data);
}

function load(name) {
  if (!requested.has(name)) {
    requested.set(name, new Promise((resolve, reject) => {
      const script = element("script", { src: `data/${name}.js` });
      const fail = () => reject(new Error(`data/${name}.js cannot be loaded. Run asv publish again.`));
      script.onload = () => (arrived.has(name) ? resolve(arrived.get(name)) : fail());
      script.onerror = fail;
      document.head.append(script);
    }));
  }
  return requested.get(name);
}

/** One point of a series or of a commit. A field whose items are all equal is stored as one number. */
function pointAt(points, index) {
  const at = (field) => (Array.isArray(points[field]) ? points[field][index] : points[field]);
  const value = at("value");
  const [low, high] = [value * (1 - at("below") / 1e4), value * (1 + at("above") / 1e4)];
  return { value, low, high, state: at("state"), run: at("run"), note: at("note") };
}

/** Children that are strings become text, never markup. */
function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

/** `columns` are [heading, class] pairs. A row is a list of cells, or the heading of a group. */
function table(columns, rows) {
  const heads = columns.map(([label, style]) => element("th", { class: style }, label));
  const body = element("tbody");
  for (const row of rows) {
    if (!Array.isArray(row)) {
      body.append(element("tr", { class: "group" }, element("th", { colspan: columns.length }, row)));
      continue;
    }
    const cells = columns.map(([label, style], index) => element(
      "td", style.includes("full") ? { class: style } : { class: style, "data-label": label }, row[index]));
    body.append(element("tr", {}, ...cells));
  }
  return element("table", { class: "stacking" }, element("thead", {}, element("tr", {}, ...heads)), body);
}

function scaleOf(value, unit) {
  const scales = Object.hasOwn(SCALES, unit) ? SCALES[unit] : [[1, ""]];
  return scales.find(([scale]) => Math.abs(value) >= scale) ?? scales.at(-1);
}

function quantity(value, unit) {
  if (!Number.isFinite(value)) return "–";
  const [scale, name] = scaleOf(value, unit);
  if (name) return `${Number((value / scale).toPrecision(4))} ${name}`;
  const rounded = Number(value.toPrecision(3));
  return rounded && Math.abs(rounded) < 1e-4 ? rounded.toExponential() : String(rounded);
}

const times = (ratio) => (Number.isFinite(ratio) ? `${ratio.toFixed(2)}×` : "");
const percent = (share) => (Number.isFinite(share) ? `${Math.round(share * 100)}%` : "");

function valueOrState(point, unit, note) {
  if (point.state === OK) return quantity(point.value, unit);
  const attributes = { class: `state ${STATE_CLASSES[point.state]}`, title: note ?? "" };
  return element("span", attributes, STATE_LABELS[point.state]);
}

/** `options` are [value, label] pairs. Unchanged options stay, so that an open list does not close. */
function fillSelect(id, options, selected) {
  const select = byId(id);
  const same = (option, index) => option.value === options[index][0] && option.textContent === options[index][1];
  if (select.length !== options.length || ![...select.options].every(same)) {
    select.replaceChildren(...options.map(([value, label]) => new Option(label, value)));
  }
  select.value = selected;
}

const peerNamesOf = (readings) => [...new Set(readings.flatMap(({ peers }) => peers.map(([name]) => name)))];
const commitOptions = (commits) => commits.map(({ hash, subject }) => [hash, `${hash} ${subject}`]).reverse();

/** The item that the address names, or the default. A name that is unknown is reported. */
function choose(items, nameOf, wanted, fallback, noun, problems) {
  const found = items.find((item) => nameOf(item) === wanted);
  if (found === undefined && wanted !== null) problems.push(`This report has no ${noun} “${wanted}”.`);
  return found ?? fallback;
}

function currentView() {
  return new URLSearchParams(location.hash.slice(1));
}

/** The address of this view with some settings changed. null removes one. */
function viewLink(changes) {
  const view = currentView();
  for (const [name, value] of Object.entries(changes)) {
    if (value === null) view.delete(name);
    else view.set(name, value);
  }
  return `#${view}`;
}

function changeView(changes) {
  location.hash = viewLink(changes);
}

/**
 * Shows the view that the address names, now and whenever it or the colour scheme changes.
 * `render` gets the view and a list for problems. Renders never overlap.
 */
function startPage(render) {
  let queue = Promise.resolve();
  const refresh = () => {
    queue = queue.then(async () => {
      const [problems, address] = [[], location.hash];
      try {
        await render(currentView(), problems);
      } catch (error) {
        problems.push(error.message);
      }
      byId("problem").textContent = problems.join(" ");
      byId("problem").hidden = !problems.length;
      document.body.dataset.shown = address;
    });
  };
  // The skip link would replace the view's address.
  document.querySelector(".skip").addEventListener("click", (event) => {
    event.preventDefault();
    byId("main").focus();
  });
  addEventListener("hashchange", refresh);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", refresh);
  refresh();
}
