// The view of recent speed, queue and cache hits, as charts over time.

import { json } from "./api.js";
import { fill, h, patch, svg } from "./dom.js";
import { duration, number, shortName } from "./format.js";
import { onChange } from "./server.js";
import { emptyState, heading, icon } from "./widgets.js";

const HEIGHT = 100;
const COLOURS = 5;
const SHORTEST_SECONDS = 120;

const total = (values) => values.reduce((sum, value) => sum + value, 0);
const together = (models, key) => models[0][key].map((_, step) => total(models.map((model) => model[key][step])));

function speeds(key) {
  return (models) => {
    const series = models.map((model, index) => ({
      name: shortName(model.name),
      colour: index % COLOURS,
      values: model[key],
    }));
    const latest = series[0].values.map((_, step) => series.find(({ values }) => values[step])?.values[step]);
    return { series, headline: latest.findLast(Boolean) ?? null };
  };
}

function queue(models) {
  const [running, waiting] = [together(models, "running"), together(models, "waiting")];
  const series = [
    { name: "Waiting", colour: 1, values: waiting },
    { name: "Running", colour: 0, values: running },
  ];
  return { series, headline: waiting.at(-1) };
}

function cache(models) {
  const [prompts, cached] = [together(models, "prompt_tokens"), together(models, "cached_tokens")];
  const series = [
    { name: "Prompt tokens", colour: "faint", values: prompts },
    { name: "From the cache", colour: 2, values: cached },
  ];
  return { series, headline: total(prompts) ? Math.round((100 * total(cached)) / total(prompts)) : null };
}

const CHARTS = [
  { title: "Writing speed", unit: "tokens/s", kind: "line", least: 10, read: speeds("decode_rate") },
  { title: "Reading speed", unit: "tokens/s", kind: "line", least: 10, read: speeds("prefill_rate") },
  { title: "Queue", unit: "waiting", kind: "steps", least: 2, read: queue },
  { title: "Cache hits", unit: "% of prompt tokens", kind: "bars", least: 10, read: cache },
];

export function activityView() {
  const charts = CHARTS.map((description) => ({ ...description, ...chart(description) }));
  const grid = h("div.charts");
  const quiet = h("div");
  const top = heading("Activity", "Every client's requests to this server, as they happen.");
  const node = h("section.sheet", h("div.stack", top, grid, quiet));

  async function update() {
    // The banner says so when the server is away.
    const activity = node.hidden ? null : await json("stoker/activity").catch(() => null);
    if (!activity) return;
    const models = sinceFirstRequest(activity);
    const why = h("p", "No model has had a request lately. Speed, queue and cache hits appear with the next one.");
    patch(quiet, !models.length && emptyState(icon("activity"), "All quiet", why, h("a.button.plain", { href: "#chat" }, "Go to the chat")));
    if (!models.length) return fill(grid);
    for (const { show, read } of charts) show({ ...read(models), stepSeconds: activity.step_seconds });
    if (!grid.firstChild) fill(grid, charts.map((each) => each.node));
  }

  onChange(update);
  return { node, isLive: true };
}

/** The charts widen by the minute, so that the first requests are not squeezed into a corner. */
function sinceFirstRequest({ models, step_seconds: stepSeconds }) {
  const ages = models.map(({ running, waiting }) => {
    const first = running.findIndex((count, step) => count || waiting[step]);
    return (running.length - Math.max(first, 0)) * stepSeconds;
  });
  const steps = Math.ceil(Math.max(SHORTEST_SECONDS, ...ages) / 60) * (60 / stepSeconds);
  const recent = ([key, value]) => [key, Array.isArray(value) ? value.slice(-steps) : value];
  return models.map((model) => Object.fromEntries(Object.entries(model).map(recent)));
}

/**
 * Its lines stretch with the page; its labels are HTML, and so do not.
 * `show({ series, stepSeconds, headline })`; a series is `{ name, colour, values }`, null for a gap.
 */
function chart({ title, unit, kind, least }) {
  let data;
  let pointed = null;
  const figure = h("b");
  const plot = svg("svg", { preserveAspectRatio: "none", role: "img" });
  const levels = h("div.levels");
  const times = h("div.times");
  const legend = h("ul.legend");
  const cursor = h("i.cursor", { hidden: true });
  const area = h("div.plot", { onpointermove: point, onpointerleave: () => point(null) }, plot, cursor);
  const caption = h("figcaption", h("h2", title), h("p", figure, h("span", unit)));
  const node = h("figure.card.chart", caption, h("div.frame", levels, area, times), legend);

  function show(latest) {
    data = latest;
    const steps = data.series[0].values.length;
    const top = roundUp(Math.max(least, ...data.series.flatMap(({ values }) => values)));
    figure.textContent = data.headline === null ? "–" : number(data.headline);
    plot.ariaLabel = `${title}: ${figure.textContent} ${unit}`;
    plot.setAttribute("viewBox", `0 0 ${steps} ${HEIGHT}`);
    fill(plot, data.series.map(({ values, colour }) => svg(`g.series-${colour}`, DRAW[kind](values, top))));
    fill(levels, [top, top / 2, 0].map((level) => h("span", number(level))));
    fill(times, h("span", `${duration(steps * data.stepSeconds)} ago`), h("span", "now"));
    showLegend();
  }

  function point(event) {
    const { left, width } = area.getBoundingClientRect();
    pointed = event && Math.min(Math.max((event.clientX - left) / width, 0), 0.999);
    cursor.hidden = !event;
    cursor.style.left = `${100 * pointed}%`;
    showLegend();
  }

  function showLegend() {
    const entry = ({ name, colour, values }) => {
      const value = pointed === null ? null : values[Math.floor(pointed * values.length)];
      return h("li", h(`i.series-${colour}`), name, value !== null && h("b", number(value)));
    };
    fill(legend, data.series.map(entry));
  }

  return { node, show };
}

const DRAW = {
  /** A value between two gaps is a dot. */
  line(values, top) {
    const places = values.map((value, step) => value !== null && `${step + 0.5} ${heightOf(value, top)}`);
    const line = places.map((place, step) => (place ? `${places[step - 1] ? "L" : "M"}${place}` : ""));
    const dots = places.map((place, step) => (place && !(places[step - 1] && places[step + 1]) ? `M${place}h0` : ""));
    return [svg("path.line", { d: line.join("") }), svg("path.dots", { d: dots.join("") })];
  },
  steps(values, top) {
    const outline = values.map((value) => `V${heightOf(value, top)}h1`).join("");
    return [svg("path.area", { d: `M0 ${HEIGHT}${outline}V${HEIGHT}z` }), svg("path.line", { d: `M0 ${HEIGHT}${outline}` })];
  },
  bars(values, top) {
    const bar = (value, step) => (value ? `M${step + 0.1} ${HEIGHT}V${heightOf(value, top)}h.8V${HEIGHT}z` : "");
    return svg("path.bars", { d: values.map(bar).join("") });
  },
};

function heightOf(value, top) {
  return (HEIGHT * (1 - value / top)).toFixed(1);
}

/** To a number whose half is round too. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 4, 6, 8, 10].find((factor) => factor * power >= value) * power;
}
