"""Parses long prompts of token ids a slice at a time.

Each pass over a million Python integers holds the GIL for tens of milliseconds, and stops every stream.
"""

import re
from array import array

import msgspec

SLICE_BYTES = 1 << 15

_BATCH = re.compile(rb"\[\s*\[")
_decode_ids = msgspec.json.Decoder(list[int], strict=False).decode


def parse_token_ids(prompt: bytes) -> "list[array[int]] | None":
    """`prompt` is valid JSON. Returns None unless it is a list of 32-bit integers, or a list of those."""
    if b'"' in prompt:
        return None
    try:
        if not _BATCH.match(prompt):
            return [_parse_list(prompt)]
        return [_parse_list(bytes(one)) for one in msgspec.json.decode(prompt, type=list[msgspec.Raw])]
    except (ValueError, OverflowError, RecursionError, msgspec.DecodeError):
        return None


def _parse_list(text: bytes) -> "array[int]":
    if not text.startswith(b"["):
        raise ValueError("not a list")
    ids, start = array("i"), 1
    while (comma := text.find(b",", start + SLICE_BYTES)) != -1:
        ids.fromlist(_decode_ids(b"[%b]" % text[start:comma]))
        start = comma + 1
    ids.fromlist(_decode_ids(b"[" + text[start:]))
    return ids
