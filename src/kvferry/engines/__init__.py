"""Adapters for inference engines. They translate an engine's hooks and decide nothing."""
