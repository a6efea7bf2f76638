"""Benchmarks. Each runs as a module: `python -m benchmarks.transfer`."""
