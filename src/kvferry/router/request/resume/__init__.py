"""Resuming a completions or chat stream from its events alone, on engines that keep no journal."""

from kvferry.router.request.resume.base import BaseResumer, Diverged, OtherWeights
from kvferry.router.request.resume.resumer import Resumer

__all__ = ["BaseResumer", "Diverged", "OtherWeights", "Resumer"]
