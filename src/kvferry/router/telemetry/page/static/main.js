// Polls the router, and shows one of three things: the fleet, the key prompt, or that it is gone.

import { KeyNeeded, fetchStatus, setKey } from "./client.js";
import { byId, write } from "./dom.js";
import { diagnose, showFleet } from "./fleet.js";
import { duration } from "./format.js";
import { followHistory } from "./history.js";

const POLL_MS = 1000;

let answeredAt = null;

function showState(state, tone, detail = "") {
  write(byId("state"), state, tone);
  write(byId("uptime"), detail);
  document.title = `${state} · kvferry`;
}

function showNotice(text, tone) {
  write(byId("notice"), text, tone);
  byId("notice").hidden = !text;
}

function showStatus(status) {
  showFleet(status);
  const [text, tone] = diagnose(status);
  showNotice(text, tone);
  showState(status.state, tone || "good", `up ${duration(status.uptime_s)}`);
  byId("fleet").hidden = false;
  byId("fleet").classList.remove("stale");
  answeredAt = new Date();
}

function showUnreachable(reason) {
  const age = answeredAt ? ` The figures below are from ${answeredAt.toLocaleString()}.` : "";
  showState("unreachable", "bad");
  showNotice(`Cannot reach the router: ${reason}. Still trying.${age}`, "bad");
  byId("fleet").classList.add("stale");
}

async function askForKey(complaint) {
  showState("locked", "warn");
  showNotice(complaint, "bad");
  answeredAt = null;
  byId("fleet").hidden = true;
  const form = byId("key-form");
  form.hidden = false;
  byId("key").focus();
  await new Promise((resolve) => {
    form.onsubmit = (event) => {
      event.preventDefault();
      resolve();
    };
  });
  setKey(byId("key").value.trim());
  form.reset();
  form.hidden = true;
}

// One request at a time, so answers cannot arrive out of order.
async function poll() {
  for (;;) {
    const pause = new Promise((resolve) => setTimeout(resolve, POLL_MS));
    try {
      const status = await fetchStatus();
      showStatus(status);
      await followHistory(status.uptime_s);
    } catch (error) {
      if (error instanceof KeyNeeded) await askForKey(error.message);
      else showUnreachable(error.message);
    }
    await pause;
  }
}

poll();
