// One table of engines for each role.

import { byId, fillRows, fromTemplate, setBar, write } from "./dom.js";
import { count, percent } from "./format.js";

export const ROLES = ["prefill", "decode", "capture"];
// In a long table, what needs attention must not be below the fold.
const ORDER = ["down", "starting", "draining", "ready", "drained"];
const TONES = { ready: "good", starting: "warn", draining: "warn", down: "bad" };
const FILTER_FROM_ENGINES = 12;
const MAX_ROWS = 100; // The browser lays every row out again each second.
const FULL_LOAD_AT_LEAST = 8; // Or one request would fill an idle fleet's bar.
const NEARLY_FULL = 0.9;

let engines = [];

for (const role of ROLES) byId(role).append(fromTemplate("engine-table"));
byId("filter").addEventListener("input", () => ROLES.forEach(showRole));

export function showEngines(latest) {
  engines = [...latest].sort((a, b) => ORDER.indexOf(a.state) - ORDER.indexOf(b.state));
  byId("filter").hidden = engines.length < FILTER_FROM_ENGINES && !byId("filter").value;
  ROLES.forEach(showRole);
}

function showRole(role) {
  const section = byId(role);
  const all = engines.filter((engine) => engine.role === role);
  section.hidden = role === "capture" && !all.length;
  const matching = all.filter(matchesFilter);
  const shown = matching.slice(0, MAX_ROWS);
  const fullLoad = Math.max(FULL_LOAD_AT_LEAST, ...all.map((engine) => engine.outstanding));
  write(section.querySelector("small"), summary(all));
  section.querySelector("table").hidden = !shown.length;
  const note = unlisted(all.length, matching.length);
  write(section.querySelector(".unlisted"), note);
  section.querySelector(".unlisted").hidden = !note;
  fillRows(section.querySelector("tbody"), "engine-row", shown, (find, engine) =>
    showEngine(find, engine, fullLoad),
  );
}

function unlisted(total, matching) {
  if (!total) return "None.";
  if (!matching) return "None matches the filter.";
  return matching > MAX_ROWS ? `And ${count(matching - MAX_ROWS)} more, which the filter finds.` : "";
}

function matchesFilter(engine) {
  const text = [engine.url, engine.state, ...engine.models].join(" ").toLowerCase();
  const words = byId("filter").value.toLowerCase().split(" ");
  return words.every((word) => text.includes(word));
}

function summary(all) {
  const counts = new Map();
  for (const { state } of all) counts.set(state, (counts.get(state) ?? 0) + 1);
  return [...counts].map(([state, number]) => `${number} ${state}`).join(", ");
}

function showEngine(find, engine, fullLoad) {
  write(find(".url"), engine.url);
  write(find(".models"), engine.models.join(", "));
  find(".models").title = engine.models.join("\n");
  write(find(".state"), engine.state, TONES[engine.state]);
  write(find(".load"), count(engine.outstanding));
  setBar(find(".load-bar"), engine.outstanding / fullLoad);
  const cacheTone = engine.cache_usage > NEARLY_FULL ? "warn" : "";
  write(find(".cache"), percent(engine.cache_usage), cacheTone);
  setBar(find(".cache-bar"), engine.cache_usage);
  const lost = engine.quarantined_blocks ? ` + ${count(engine.quarantined_blocks)} quarantined` : "";
  write(find(".held"), count(engine.held_blocks) + lost, lost ? "bad" : "");
  write(find(".requests"), count(engine.requests));
  write(find(".failures"), count(engine.failures), engine.failures ? "bad" : "");
}
