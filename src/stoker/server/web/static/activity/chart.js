// A chart over time. Its lines stretch with the page; its labels are HTML, and so do not.

import { fill, h, svg } from "../dom.js";
import { duration, number } from "../format.js";

const HEIGHT = 100;

/** `show({ series, stepSeconds, headline })`; a series is `{ name, colour, values }`, null for a gap. */
export function chart({ title, unit, kind, least }) {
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
