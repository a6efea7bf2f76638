// One chart of the router's history: a line for each series, and a band where an engine was down.

import { fromTemplate, write } from "./dom.js";

const HEIGHT = 100;

/**
 * `series` maps a CSS class, which colours a line, to its value in each of the view's intervals.
 * `label` names a value on the axis, which goes up to `least` or more.
 */
export function drawChart(figure, { intervals, startS, spanS, pointed }, series, label, least) {
  if (!figure.children.length) setUp(figure, Object.keys(series));
  const known = Object.values(series).flat().filter((value) => value != null);
  const top = roundUp(Math.max(least, ...known));
  const x = (atS) => atS - startS;
  const left = (one) => Math.max(x(one.end_s - one.seconds), 0);
  const draw = (name, steps) => figure.querySelector(`.${name}`).setAttribute("d", steps.join(""));
  const band = (one) => `M${x(one.end_s)},0v${HEIGHT}H${left(one)}V0Z`;
  figure.querySelector("svg").setAttribute("viewBox", `0 0 ${spanS} ${HEIGHT}`);
  write(figure.querySelector(".top"), known.length ? label(top) : "");
  write(figure.querySelector(".middle"), known.length ? label(top / 2) : "");
  draw("outage", intervals.filter((one) => one.engines_down).map(band));
  draw("cursor", pointed ? [`M${x(pointed.end_s)},0v${HEIGHT}`] : []);
  for (const [name, values] of Object.entries(series)) {
    // A line starts where its first interval does, so that a single value is seen too.
    const step = (value, i) => {
      if (value == null) return "";
      const [one, y] = [intervals[i], HEIGHT * (1 - value / top)];
      return `${values[i - 1] == null ? `M${left(one)},${y}` : ""}L${x(one.end_s)},${y}`;
    };
    draw(name, values.map(step));
  }
}

function setUp(figure, names) {
  figure.append(fromTemplate("chart"));
  const svg = figure.querySelector("svg");
  for (const name of names.toReversed()) {
    svg.appendChild(document.createElementNS(svg.namespaceURI, "path")).classList.add("line", name);
  }
}

/** To a number that is still round when it is halved. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 3, 4, 6, 8, 10].map((digit) => digit * power).find((top) => top >= value) ?? value;
}
