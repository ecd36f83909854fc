"""An error as the user sees it."""

import sys


def report(error: BaseException) -> None:
    message = " ".join(str(error).splitlines()) or type(error).__name__
    print(f"error: {message}", file=sys.stderr, flush=True)
