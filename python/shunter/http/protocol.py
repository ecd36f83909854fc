"""What a router and its replicas say to each other. docs/operators/disaggregation.md describes the exchange.

Bodies are MessagePack, except for a client's request and for errors, which have OpenAI's shape. With a
cluster secret, every request carries it as a bearer token.
"""

import asyncio
import struct
from typing import Literal

import msgspec
from aiohttp import StreamReader

PREFIX = "/internal"
# GET on either role returns a Status.
STATUS_PATH = f"{PREFIX}/status"
# A decoder serves each route of each API under PREFIX too. POST a client's body there.
# - A route that generates, such as "/v1/chat/completions", returns an error, or 200 and frames up to an End
#   or a Failure. Closing the connection cancels the request. TENANT_HEADER says whose prefix cache to use:
#   any text that differs between clients who must stay apart.
# - Any other, such as "/tokenize", returns the body that it would without the prefix.
#
# POST a ReissueRequest to a decoder, which returns 204. If the sequence still waits, a new PrefillRequest for
# it follows among the frames.
REORDER_PATH = f"{PREFIX}/reorder"
# POST `PrefillRequest.order` to a prefiller. An error status means that it is unused, and may go elsewhere.
# Otherwise 200 comes at once and a PrefillResult later, and closing the connection cancels the work. One that
# may have been accepted needs a ReissueRequest: if it is posted again, the decoder refuses the second claim.
FILL_PATH = f"{PREFIX}/fill"

TENANT_HEADER = "Shunter-Tenant"
BLOCK_TOKENS = 64
MAX_FRAME_BYTES = 2**30
_LENGTH = struct.Struct("<I")


class Status(msgspec.Struct, frozen=True, kw_only=True):
    role: Literal["prefill", "decode"]
    instance: str  # This id is new with each start of the process.
    draining: bool  # A draining replica finishes what it has, and takes nothing more.
    model: str  # This is the served model's name.
    max_model_len: int
    # A prefiller can serve a decoder with equal settings. Each is a phrase, such as "kv_cache_dtype fp8".
    settings: list[str]
    kv_cache_tokens: int  # This and the next are summed over DP ranks.
    max_num_seqs: int
    sequences: int  # This counts the running and waiting sequences of all routers.
    # Only a prefiller reports the remaining fields.
    queued_tokens: int = 0  # This counts the tokens of prefills that are accepted and not finished.
    accepted_tokens: int = 0  # This and the next two are totals since the start.
    filled_tokens: int = 0
    busy_seconds: float = 0  # A prefiller is busy while it has a prefill request.


class PrefillRequest(msgspec.Struct, tag="Order", array_like=True):
    """The decoder has reserved pages for one sequence, and asks for its KV cache. The C++ API calls this an
    order. Another follows for the same sequence after a ReissueRequest or a preemption."""

    sequence: int
    tokens: int
    prefixes: list[int]  # Each hashes the cache salt and the tokens up to the end of one whole block.
    order: bytes


class Events(msgspec.Struct, tag=True, array_like=True):
    """The next server-sent events of a streamed reply."""

    data: bytes


class End(msgspec.Struct, tag=True, array_like=True):
    """The last events of a streamed reply, or the whole JSON body of any other."""

    data: bytes
    streamed: bool


class Failure(msgspec.Struct, tag=True, array_like=True):
    status: int
    body: bytes  # The error has OpenAI's shape, whichever API the client used.


Frame = PrefillRequest | Events | End | Failure
_frames = msgspec.msgpack.Decoder(Frame)


class ReissueRequest(msgspec.Struct):
    sequence: int


class PrefillResult(msgspec.Struct):
    error: str | None = None
    worth_retrying: bool = True  # This is False if the prompt itself is the cause.


def encode_frame(frame: Frame) -> bytes:
    body = msgspec.msgpack.encode(frame)
    return _LENGTH.pack(len(body)) + body


async def read_frame(stream: StreamReader) -> Frame:
    """Raises ConnectionError if the stream ends early or holds something else."""
    try:
        (length,) = _LENGTH.unpack(await stream.readexactly(_LENGTH.size))
        if length > MAX_FRAME_BYTES:
            raise ConnectionError(f"it sent a frame of {length} bytes")
        frame: Frame = _frames.decode(await stream.readexactly(length))
    except asyncio.IncompleteReadError as error:
        raise ConnectionError("its answer broke off") from error
    except msgspec.DecodeError as error:
        raise ConnectionError(f"its answer is malformed: {error}") from error
    return frame
