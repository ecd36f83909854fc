"""The command line of `shunter bench`, and the named cases of its suite."""

from shunter.bench.cli.commands import app

__all__ = ["app"]
