"""Keeps the text of a request out of the log."""

import re

_QUOTED = re.compile(r"""(?<!\w)(['"])(?:\\.|(?!\1).)*\1?""", re.DOTALL)  # Not the ' of "model's".
_FIELD = re.compile(r" - at `\$[\w.\[\]]*`\Z", re.ASCII)  # msgspec ends its errors with the field at fault.
MAX_CHARACTERS = 1000


def redact(message: str) -> str:
    """Leaves only Shunter's own words of an error about a request.

    Such a message puts the request's values in quotes. After a colon it has the error of a template, a
    grammar or a parser, which can hold any part of a prompt or an answer.
    """
    own, colon, _ = _QUOTED.sub("...", message[:MAX_CHARACTERS]).partition(": ")
    field = _FIELD.search(message[-MAX_CHARACTERS:])
    return f"{own}: ...{field[0] if field else ''}" if colon else own
