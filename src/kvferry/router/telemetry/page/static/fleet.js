// One answer of /status, on the page.

import { byId, fillRows, setBar, setTone, write } from "./dom.js";
import { ROLES, showEngines } from "./engines.js";
import { count, duration, latency, percent } from "./format.js";

const PHASES = ["prefill", "handoff", "decode"];
const HARMLESS_OUTCOMES = new Map([["ok", "good"], ["unneeded", ""], ["cancelled", ""]]);
const HARMLESS_FETCHES = new Map([...HARMLESS_OUTCOMES, ["miss", ""], ["busy", ""]]);
const SOURCES = new Map([["computed", ""], ["local", "good"], ["fetched", "good"]]);

export function showFleet(status) {
  showTotals(status);
  showPhases(status.first_token_ms);
  showEngines(status.engines);
  showReuse(status);
  showOutcomes("outcomes", status.pulls, HARMLESS_OUTCOMES);
  showFaults(status.faults);
}

/** What an operator must know first, as `[text, tone]`. The text is empty when all is well. */
export function diagnose({ state, engines, mismatches = [] }) {
  const ready = engines.filter((engine) => engine.state === "ready");
  const captures = engines.filter((engine) => engine.role === "capture").length;
  const isNeeded = (role) => (role === "capture" ? captures > 0 : captures < engines.length);
  const lacking = ROLES.find((role) => isNeeded(role) && !ready.some((one) => one.role === role));
  if (state === "draining") return ["The router is draining, and takes no new requests.", "warn"];
  if (!engines.length) return ["The router has no engines, so it cannot serve requests.", "bad"];
  if (state === "starting") return ["The engines are starting.", "warn"];
  if (!ready.length) return ["No engine is ready, so requests fail.", "bad"];
  if (mismatches.length) return [`Handoffs are refused: ${mismatches[0].text}.`, "bad"];
  if (lacking === "capture") return ["No capture engine is ready, so trainers wait.", "warn"];
  if (lacking && ready.every((engine) => engine.kind === "sglang")) {
    return [`No ${lacking} engine is ready, so requests fail.`, "bad"];
  }
  if (lacking) return [`No ${lacking} engine is ready, so there are no handoffs.`, "warn"];
  const down = engines.filter((engine) => engine.state === "down");
  if (down.length === 1) return [`The ${down[0].role} engine ${down[0].url} is down.`, "warn"];
  if (down.length) return [`${count(down.length)} engines are down.`, "warn"];
  return ["", ""];
}

function showTotals(status) {
  const inState = (state) => status.engines.filter((engine) => engine.state === state).length;
  const ready = `${count(inState("ready"))} of ${count(status.engines.length)}`;
  write(byId("ready"), ready, inState("down") ? "bad" : "");
  for (const name of ["in_flight", "requests", "handoffs", "moves"]) {
    write(byId(name), count(status[name]));
  }
  for (const name of ["queued", "retries", "resumes"]) {
    write(byId(name), count(status[name]), status[name] ? "warn" : "");
  }
  write(byId("errors"), count(status.errors), status.errors ? "bad" : "");
}

function showPhases(firstTokenMs) {
  // Only a stream shows its first token. Without one, the other phases' sum would flatter.
  const rows = PHASES.map((phase) => [phase, firstTokenMs[phase]]);
  const total = firstTokenMs.decode == null ? null : sumOf(rows);
  write(byId("first-token"), latency(total));
  showShares("phases", rows, () => "", latency, total);
}

/** Older engines report none of this, and routers predict only for engines that share prefixes. */
function showReuse({ prefill_tokens: tokens = {}, predicted_tokens: predicted, fetches = {} }) {
  const rows = [...SOURCES.keys()].map((name) => [name, tokens[name] ?? 0]);
  const total = sumOf(rows);
  for (const card of document.querySelectorAll(".reuse")) card.hidden = !total;
  if (!total) return;
  write(byId("hits"), percent(1 - (tokens.computed ?? 0) / total));
  write(byId("predicted"), predicted ? `, predicted ${percent(predicted / total)}` : "");
  showShares("sources", rows, (name) => SOURCES.get(name));
  showOutcomes("fetches", fetches, HARMLESS_FETCHES);
}

function showOutcomes(id, counts, tones) {
  const outcomes = Object.entries(counts).filter(([, number]) => number > 0);
  outcomes.sort((a, b) => b[1] - a[1]);
  byId(`no-${id}`).hidden = outcomes.length > 0;
  showShares(id, outcomes, (name) => tones.get(name) ?? "bad");
}

function showShares(id, rows, toneOf, format = count, total = sumOf(rows)) {
  fillRows(byId(id), "outcome-row", rows, (find, [name, number]) => {
    const tone = toneOf(name);
    const share = total && number != null ? number / total : null;
    write(find(".name"), name, tone);
    setTone(find(".bar"), tone);
    setBar(find(".bar"), share);
    write(find(".count"), format(number));
    write(find(".share"), percent(share));
  });
}

function sumOf(rows) {
  return rows.reduce((sum, [, number]) => sum + (number ?? 0), 0);
}

function showFaults(faults) {
  byId("no-faults").hidden = faults.length > 0;
  fillRows(byId("faults"), "fault-row", faults, (find, fault) => {
    write(find(".age"), `${duration(fault.age_s)} ago`);
    write(find(".url"), fault.engine ?? "router");
    write(find(".text"), fault.text);
  });
}
