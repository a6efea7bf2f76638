"""NIXL, Mooncake and gloo open ports, so engines that use them run in a network namespace."""

import pytest

from tests.support.isolation import run_isolated

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]


def test_real_engines_over_every_transport():
    run_isolated("pytest", "tests/engines/sglang/over_wires.py", timeout_s=800)
