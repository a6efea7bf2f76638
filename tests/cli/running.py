"""A command run in this process, and the findings that `kvferry doctor` has printed."""

import contextlib
import io
import json
from dataclasses import dataclass
from unittest import mock

import pytest

from kvferry.cli import main
from kvferry.transport import registry

WITHOUT_PORTS = [name for name in registry.BUILT_IN if not registry.load(name).opens_ports]


def run(*words):
    """The exit status, and all that was printed."""
    output = io.StringIO()
    with (
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
        pytest.raises(SystemExit) as stop,
    ):
        main(list(map(str, words)))
    return stop.value.code, output.getvalue()


def options_of_up(*words):
    """What `kvferry up` would start."""
    with mock.patch("kvferry.launch.up", return_value=0) as up:
        code, output = run("up", *words)
    assert code == 0, output
    return up.call_args.args[0]


@dataclass
class Findings:
    all: list[dict]
    speeds: dict[str, dict]

    def lines(self, *levels):
        return [
            f"{one['subject']}: {one['text']} -> {one['remedy']}"
            for one in self.all
            if one["level"] in levels
        ]

    @property
    def troubles(self):
        return self.lines("warn", "fail")

    def one(self, level, *words):
        found = [line for line in self.lines(level) if all(str(word) in line for word in words)]
        assert len(found) == 1, json.dumps(self.all, indent=1)
        return found[0]


def doctor(*words):
    return findings_of(*run("doctor", "--json", *words))


def findings_of(status, output):
    report = json.loads(output)
    findings = Findings(report["findings"], {one["name"]: one for one in report.get("speeds", ())})
    assert (status, report["passed"]) == ((1, False) if findings.lines("fail") else (0, True))
    assert all(one["remedy"] for one in findings.all if one["level"] != "ok")
    return findings


def between(prefill, decode, *words):
    return doctor("--prefill", prefill.url, "--decode", decode.url, *words)
