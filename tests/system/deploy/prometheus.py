"""A real Prometheus on loopback that is given its samples, so that an hour takes no time."""

import json
import struct
import time
from contextlib import contextmanager

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.launch.command import Command
from tests.router.discovery.rig import free_ports
from tests.system.deploy.programs import find

STEP_S = 30


class Prometheus:
    """Its clock, `now_s`, starts days ago, and moves only when the test moves it."""

    def __init__(self, http):
        self._http, self._series = http, []
        self.now_s = int(time.time()) - 5 * 86400

    def scrape(self, text, **target):
        """Keep an answer of /metrics, with the labels of its target, until the next query."""
        samples = [one for family in text_string_to_metric_families(text) for one in family.samples]
        for name, labels, value, *_ in [("up", {}, 1), *samples]:
            pairs = sorted((labels | target | {"__name__": name}).items())
            series = b"".join(
                _field(1, _field(1, k.encode()) + _field(2, v.encode())) for k, v in pairs if v
            )
            sample = b"\x09" + struct.pack("<d", value) + b"\x10" + _varint(self.now_s * 1000)
            self._series.append(_field(1, series + _field(2, sample)))

    def query(self, expression, for_s=0):
        """The labels and the last value of each series that has been there all of this time."""
        self._write()
        span = {"start": self.now_s - for_s, "end": self.now_s, "step": STEP_S}
        found = self.get("query_range", query=expression, **span)["result"]
        whole = [one for one in found if len(one["values"]) > for_s // STEP_S]
        return [(one["metric"], float(one["values"][-1][1])) for one in whole]

    def get(self, route, **params):
        reply = self._http.get(route, params=params)
        assert reply.is_success, reply.text
        return reply.json()["data"]

    def _write(self):
        """Remote write takes Protobuf in Snappy, which allows one uncompressed literal."""
        if message := b"".join(self._series):
            body = _varint(len(message)) + b"\xfc" + struct.pack("<I", len(message) - 1) + message
            reply, self._series = self._http.post("write", content=body), []
            assert reply.is_success, reply.text


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, data):
    return bytes([number << 3 | 2]) + _varint(len(data)) + data


@contextmanager
def prometheus_with(rules, folder):
    """It does not start if a rule is malformed."""
    (folder / "rules.yml").write_text(json.dumps(rules))
    # Once it had stored an alert at the real time, it would refuse our older samples.
    config = {"global": {"evaluation_interval": "100y"}, "rule_files": ["rules.yml"]}
    (folder / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_ports(1)[0]}"
    words = [f"--web.listen-address={address}", "--web.enable-remote-write-receiver"]
    with (
        Command(words, folder, program=[find("prometheus")]) as server,
        httpx.Client(base_url=f"http://{address}/api/v1/", timeout=60, trust_env=False) as http,
    ):
        server.wait_for("ready to receive web requests")
        yield Prometheus(http)
