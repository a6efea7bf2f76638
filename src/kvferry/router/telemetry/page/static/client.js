// Asks the router for its status and history, with the key if one was given.

const TIMEOUT_S = 4;
// One tab may visit several routers behind one proxy, and each must get only its own key.
const STORED_AS = `kvferry key ${location.pathname}`;

export class KeyNeeded extends Error {}

let key = withStorage((storage) => storage.getItem(STORED_AS)) ?? "";

export function setKey(text) {
  key = text;
  withStorage((storage) => (key ? storage.setItem(STORED_AS, key) : storage.removeItem(STORED_AS)));
}

export const fetchStatus = () => fetchJson("status", "engines");

export const fetchHistory = (seconds) => fetchJson(`status/history?seconds=${seconds}`, "intervals");

/** The answer must have a `list`. Throws errors whose messages are for the reader. */
async function fetchJson(path, list) {
  const [code, body] = await get(path);
  if (code === 401) {
    const message = key ? "The router refused that key." : "";
    setKey("");
    throw new KeyNeeded(message);
  }
  if (code !== 200) throw new Error(`it answered with HTTP ${code}`);
  const answer = parse(body);
  if (!Array.isArray(answer?.[list])) throw new Error("the answer is not a router's");
  return answer;
}

async function get(path) {
  const headers = key ? { Authorization: `Bearer ${asHeader(key)}` } : {};
  const signal = AbortSignal.timeout(TIMEOUT_S * 1000);
  try {
    const response = await fetch(path, { headers, signal, cache: "no-store" });
    return [response.status, await response.text()];
  } catch {
    throw new Error(signal.aborted ? `no answer in ${TIMEOUT_S} s` : "the connection failed");
  }
}

function parse(body) {
  try {
    return JSON.parse(body);
  } catch {
    return null;
  }
}

// `fetch` takes a header as one character for each byte, and throws on any other text.
function asHeader(text) {
  return Array.from(new TextEncoder().encode(text), (byte) => String.fromCharCode(byte)).join("");
}

// A browser that blocks site data throws on any use. The key then lasts until a reload.
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}
