// Numbers as people read them. What the router does not know is a dash, never a zero.

const UNKNOWN = "–";
const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const tick = (value) => SHORT.format(value);

export const count = (value) => (value == null ? UNKNOWN : WHOLE.format(value));

export function measure(value, unit) {
  if (value == null) return UNKNOWN;
  if (value > 0 && value < 0.1) return `<0.1 ${unit}`;
  return `${value < 100 ? value.toFixed(1) : count(value)} ${unit}`;
}

export const latency = (ms) => (ms >= 10_000 ? measure(ms / 1000, "s") : measure(ms, "ms"));

export function percent(share) {
  if (share == null) return UNKNOWN;
  if (share > 0 && share < 0.01) return "<1%";
  if (share > 0.99 && share < 1) return ">99%";
  return `${Math.round(share * 100)}%`;
}

export function duration(seconds) {
  const minutes = Math.floor(seconds / 60);
  const hours = Math.floor(minutes / 60);
  if (hours >= 24) return `${Math.floor(hours / 24)} d ${hours % 24} h`;
  if (hours) return minutes % 60 ? `${hours} h ${minutes % 60} min` : `${hours} h`;
  return minutes ? `${minutes} min` : `${Math.floor(seconds)} s`;
}
