"""Server-sent events."""

STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def event(data: bytes) -> bytes:
    """`data` must be one line, as encoded JSON is."""
    return b"data: %b\n\n" % data
