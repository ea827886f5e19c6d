import { json } from "../api.js";
import { fill, h, patch } from "../dom.js";
import { shortName } from "../format.js";
import { icon } from "../icons.js";
import { onChange } from "../server.js";
import { emptyState, heading } from "../widgets.js";
import { chart } from "./chart.js";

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
