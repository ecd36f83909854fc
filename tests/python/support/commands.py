"""Runs a `shunter` command to its end."""

import os
import subprocess

from serving import SHUNTER, WAIT_SECONDS


def run(*arguments, env=None):
    command = [*SHUNTER, *map(str, arguments)]
    environment = os.environ | (env or {})
    return subprocess.run(
        command, capture_output=True, encoding="utf-8", timeout=WAIT_SECONDS, env=environment
    )


def failure(*arguments, env=None):
    """The one line that a failing command must print."""
    result = run(*arguments, env=env)
    assert (result.returncode, result.stdout) == (1, ""), result
    assert result.stderr.startswith("error: "), result.stderr
    assert result.stderr.count("\n") == 1, result.stderr
    return result.stderr
