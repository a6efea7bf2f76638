"""Suites that run in a network namespace, over the transports that open ports."""

import pytest

from tests.support.isolation import run_isolated

# Mooncake's run is mostly idle: each of its hundreds of engines takes a second to close.
pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]

LIBRARY = [
    "tests/transfer/test_handoffs.py",
    "tests/transfer/test_layouts.py",
    "tests/transfer/test_overlap_and_spill.py",
    "tests/layout/test_conversions.py",
]


@pytest.mark.parametrize("transport", ["ipc", "nixl", "mooncake", "collective"])
def test_the_librarys_tests_of_handoffs_overlap_and_unlike_layouts(transport):
    for chosen in ("not ipv6", "ipv6"):  # Mooncake has one address family for a whole process.
        run_isolated("pytest", f"--transport={transport}", "-k", chosen, *LIBRARY, timeout_s=800)


@pytest.mark.usefixtures("cpu_vllm")
def test_real_engines():
    run_isolated("pytest", "tests/engines/vllm/real/over_wires.py", timeout_s=800)
