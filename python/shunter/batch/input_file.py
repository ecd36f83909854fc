"""Reads a batch's requests, one line at a time."""

import io
import json
from collections.abc import Generator
from typing import Literal, NamedTuple

import msgspec

from shunter._core import InvalidInput
from shunter.http.bodies import decode_json
from shunter.http.errors import ApiError


class _Named(msgspec.Struct):
    custom_id: str


class BatchRequest(_Named):
    url: str
    body: msgspec.Raw
    method: Literal["POST", "post"] = "POST"


class Line(NamedTuple):
    number: int  # This counts from 1, as an editor does.
    custom_id: str | None
    request: BatchRequest | ApiError


def read_lines(source: io.BufferedReader, max_characters: int) -> Generator[Line, None, None]:
    """Blank lines are passed over. A line that is no request comes as the error that says why."""
    # Bytes that are not UTF-8 survive as escapes, so that they fail only their own line.
    text = io.TextIOWrapper(source, json.detect_encoding(source.peek(4)), errors="surrogateescape")
    first_uses: dict[str, int] = {}
    number = 0
    try:
        while line := text.readline(max_characters + 1):
            number += 1
            if len(line.removesuffix("\n")) > max_characters:
                while line and not line.endswith("\n"):
                    line = text.readline(max_characters)
                yield Line(number, None, ApiError(413, f"the line has over {max_characters} characters"))
            elif line.strip():
                yield _parse(number, line.encode(errors="surrogateescape"), first_uses)
    except UnicodeError as error:
        raise InvalidInput(f"{source.name} is not valid {text.encoding} after line {number}") from error
    finally:
        text.detach()  # Otherwise the wrapper would close the caller's file.


def _parse(number: int, data: bytes, first_uses: dict[str, int]) -> Line:
    custom_id = None
    try:
        custom_id = decode_json(data, _Named).custom_id
        if (first := first_uses.setdefault(custom_id, number)) != number:
            raise ApiError(400, f"line {first} has the same custom_id", code="duplicate_custom_id")
        return Line(number, custom_id, decode_json(data, BatchRequest))
    except ApiError as error:
        if custom_id is None:
            error = ApiError(400, f"each line must be one JSON object with a custom_id, but {error}")
        return Line(number, custom_id, error)
