"""Counts the values in a JSON body before it is parsed.

The parser holds the GIL throughout, and makes 60 bytes of objects out of 3 bytes of `[],`. A limit on bytes
alone would let one body stop every stream for seconds.
"""

from shunter.http.errors import ApiError

MAX_OBJECTS = 1 << 19  # This counts objects, arrays and strings, keys included.
LEAST_VALUE_LIMIT = 1 << 21
SLICE_BYTES = 1 << 17


def check_value_counts(body: bytes, max_model_len: int) -> None:
    """A prompt of token ids may have a value for each token of the context."""
    if len(body) <= MAX_OBJECTS:
        return
    max_values = max(LEAST_VALUE_LIMIT, 2 * max_model_len)
    quotes = containers = commas = 0
    escaped = b""  # A backslash at the end of one slice belongs to the next.
    for start in range(0, len(body), SLICE_BYTES):
        text = escaped + body[start : start + SLICE_BYTES]
        if b"\\" in text:
            text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
        escaped = b"\\" if text.endswith(b"\\") else b""
        parts = text.split(b'"')
        unquoted = b"".join(parts[quotes % 2 :: 2])
        quotes += len(parts) - 1
        containers += unquoted.count(b"[") + unquoted.count(b"{")
        commas += unquoted.count(b",")
        if containers + quotes // 2 > MAX_OBJECTS:
            raise ApiError(
                400, f"the body has more than the limit of {MAX_OBJECTS} objects, arrays and strings"
            )
        if commas > max_values:
            raise ApiError(400, f"the body has more than the limit of {max_values} values")
