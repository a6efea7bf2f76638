"""The SGLang adapter. This module imports nothing heavy: every SGLang process loads it."""

BACKEND_NAME = "kvferry"


def register() -> None:
    """Make the backend known to SGLang, which calls this through an entry point."""
