"""The process's limit on open connections."""

import resource


def allow_many_connections() -> None:
    """Each stream is a descriptor, and the usual soft limit of 1,024 is below a queue's length."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
