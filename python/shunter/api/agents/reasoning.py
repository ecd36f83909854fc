"""Carries reasoning in the opaque fields that clients return unread. It is encoded, and not encrypted."""

import base64

PREFIX = b"shunter-reasoning:"


def pack_reasoning(data: bytes | bytearray) -> str:
    return base64.b64encode(PREFIX + data).decode()


def unpack_reasoning(packed: str | None) -> str:
    """Another provider's value gives no text: only its own models can read it."""
    try:
        data = base64.b64decode(packed or "", validate=True)
        return data.removeprefix(PREFIX).decode() if data.startswith(PREFIX) else ""
    except ValueError:
        return ""
