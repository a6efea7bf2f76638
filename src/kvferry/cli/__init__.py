"""The `kvferry` command."""

from kvferry.cli.app import main

__all__ = ["main"]
