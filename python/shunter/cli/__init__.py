"""The `shunter` command."""

from shunter.cli.app import main

__all__ = ["main"]
