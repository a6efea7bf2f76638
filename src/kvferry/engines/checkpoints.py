"""Which weights a model's folder or repository stands for, in words that any engine can compare."""

import re
from pathlib import Path

from kvferry.engines import files

_HUB_SNAPSHOT = re.compile(r"/models--[^/]+/snapshots/([0-9a-f]{40})/?$")


def folder_id(path: Path, needs_weights: bool = True) -> str | None:
    """None if the weights are not there. A folder in the Hub's cache is known by its commit."""
    if snapshot := _HUB_SNAPSHOT.search(str(path)):
        return f"commit {snapshot[1]}"
    if needs_weights and not files.matching(path, files.WEIGHTS):
        return None
    return f"files {files.digest_folder(path)}"
