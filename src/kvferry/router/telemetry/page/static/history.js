// The router's recent history, as charts. Their figures are those of the last minute, or of the
// interval that the reader points at. Times are the router's uptime, so a slow answer bends none.

import { drawChart } from "./chart.js";
import { KeyNeeded, fetchHistory } from "./client.js";
import { byId, write } from "./dom.js";
import { count, duration, latency, measure, percent, tick } from "./format.js";

// Engines are read every few seconds, so one interval may have two readings and the next none.
const TOKEN_WINDOW_S = 30;

const percentiles = (field) => ({
  format: latency,
  label: (ms) => (ms < 1000 ? `${tick(ms)} ms` : `${tick(ms / 1000)} s`),
  series: Object.fromEntries(["p50", "p90", "p99"].map((p) => [p, (one) => one[field]?.[p]])),
});
const ratio = (part, whole) => (one) => (one[whole] ? one[part] / one[whole] : null);
const perSecond = (value) => measure(value, "/s");

const CHARTS = {
  ttft: percentiles("ttft_ms"),
  itl: percentiles("itl_ms"),
  load: {
    format: count,
    least: 4,
    series: { "in-flight": (one) => one.in_flight, queued: (one) => one.queued },
  },
  rate: {
    format: perSecond,
    series: { arrived: ratio("requests", "seconds"), failed: ratio("errors", "seconds") },
  },
  tokens: {
    format: perSecond,
    pooled: true,
    series: { output: ratio("output_tokens", "seconds"), prompt: ratio("prompt_tokens", "seconds") },
  },
  "cache-hits": {
    format: percent,
    label: percent,
    pooled: true,
    series: { cached: ratio("cached_tokens", "prompt_tokens") },
  },
};

let history = null;
let fetchedAt = 0; // By this browser's clock.
let fetchedSpanS = 0;
let pointedShare = null; // Of a chart's width.

const spanS = () => Number(byId("span").querySelector(":checked").value);

byId("span").addEventListener("change", draw);
for (const figure of document.querySelectorAll("#charts figure")) {
  figure.onpointermove = figure.onpointerdown = (event) => {
    const { left, width } = figure.querySelector("svg")?.getBoundingClientRect() ?? {};
    pointedShare = (event.clientX - left) / width;
    draw();
  };
  figure.onpointerleave = () => {
    pointedShare = null;
    draw();
  };
}

/** Asks only if the router has a new interval or has restarted, or the reader wants more. */
export async function followHistory(uptimeS) {
  const dueS = history ? (history.intervals.at(-1)?.end_s ?? 0) + history.step_s : 0;
  const wantedS = spanS();
  if (uptimeS < dueS && uptimeS + 1 > history.uptime_s && wantedS <= fetchedSpanS) return;
  let complaint = "";
  try {
    history = await fetchHistory(wantedS + 2 * TOKEN_WINDOW_S);
    [fetchedAt, fetchedSpanS] = [Date.now(), wantedS];
  } catch (error) {
    if (error instanceof KeyNeeded) throw error;
    complaint = `Cannot read the router's history: ${error.message}.`;
  }
  write(byId("no-history"), complaint, "warn");
  byId("charts").classList.toggle("stale", Boolean(complaint));
  draw();
}

function draw() {
  byId("charts").hidden = byId("period").hidden = byId("span").hidden = !history;
  if (!history) return;
  const all = history.intervals;
  const startS = (all.at(-1)?.end_s ?? 0) - spanS();
  const isShown = (one) => one.end_s >= startS;
  const intervals = all.filter(isShown);
  const pooled = all.map((_, i) => pool(all, i)).filter(isShown);
  const at = pointedShare == null ? -1 : indexAt(intervals, startS + pointedShare * spanS());
  const view = { intervals, startS, spanS: spanS(), pointed: intervals[at] };
  for (const [id, chart] of Object.entries(CHARTS)) {
    const card = byId(id);
    const samples = chart.pooled ? pooled : intervals;
    const series = {};
    for (const [name, read] of Object.entries(chart.series)) {
      series[name] = samples.map(read);
      const value = read(samples[at] ?? history.last_minute);
      write(card.querySelector(`.legend .${name} b`), chart.format(value));
    }
    drawChart(card.querySelector("figure"), view, series, chart.label ?? tick, chart.least ?? 1);
    write(card.querySelector(".since"), `${duration(spanS())} ago`);
  }
  showPeriod(view);
}

function showPeriod({ intervals, pointed }) {
  write(byId("queue-wait"), latency((pointed ?? history.last_minute).queue_wait_ms?.p99));
  write(byId("when"), `Figures for ${pointed ? clockTime(pointed.end_s) : "the last minute"}`);
  const outage = pointed ? `engines down: ${count(pointed.engines_down)}` : "an engine was down";
  write(byId("outage"), outage);
  byId("outage").hidden = !intervals.some((one) => one.engines_down);
}

function clockTime(uptimeS) {
  return new Date(fetchedAt - 1000 * (history.uptime_s - uptimeS)).toLocaleTimeString();
}

/** Of the interval whose end is nearest, or -1 before the first one. */
function indexAt(intervals, atS) {
  if (!(atS >= intervals[0]?.end_s - intervals[0]?.seconds)) return -1;
  return Math.max(0, intervals.findLastIndex((one) => one.end_s - one.seconds / 2 <= atS));
}

/** An interval's tokens, together with those of the intervals just before it. */
function pool(intervals, last) {
  const sums = { seconds: 0, prompt_tokens: 0, cached_tokens: 0, output_tokens: 0 };
  for (let i = last; i >= 0 && sums.seconds < TOKEN_WINDOW_S; i--) {
    for (const name in sums) sums[name] += intervals[i][name];
  }
  return { ...sums, end_s: intervals[last].end_s };
}
