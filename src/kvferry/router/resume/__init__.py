"""Going on with a completions or chat stream on another engine."""

from kvferry.router.resume.journal import Journal
from kvferry.router.resume.splice import Diverged

__all__ = ["Diverged", "Journal"]
