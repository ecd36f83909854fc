"""Looks at the processes that a test started."""

from pathlib import Path


def _status(pid):
    """The fields of /proc/PID/stat after the name: the state, the parent and so on."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return ["X", "0"]


def children(parent):
    pids = (int(path.name) for path in Path("/proc").glob("[0-9]*"))
    return sorted(pid for pid in pids if int(_status(pid)[1]) == parent)


def is_running(pid):
    return _status(pid)[0] not in "XZ"
