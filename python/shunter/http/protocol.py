"""What a router and its replicas say to each other. docs/contributors/kv-transfer.md describes the exchange.

A router keeps one link (see link.py) to each front process of each replica, and makes its calls over those.
Bodies and messages are MessagePack, except for a client's request and for errors, which have OpenAI's shape.
With a cluster secret, every HTTP request carries it as a bearer token.
"""

from typing import Literal

import msgspec

VERSION = 2
VERSION_HEADER = "Shunter-Protocol"  # Version 1 had neither this header nor `Status.protocol`.

# A decoder serves each route that generates nothing, such as "/tokenize", under PREFIX too.
PREFIX = "/internal"
STATUS_PATH = f"{PREFIX}/status"  # GET returns a Status.
# This is a WebSocket. The replica first sends a bare Status. Closing it cancels all of its calls.
LINK_PATH = f"{PREFIX}/link"

BLOCK_TOKENS = 64


def version_mismatch(router: object, replica: object) -> str:
    return (
        f"the router speaks protocol version {router} and the replica version {replica}; "
        "run the same release of Shunter on both"
    )


class Versioned(msgspec.Struct, frozen=True, kw_only=True):
    """The part of a Status that every version can read."""

    protocol: int = 1


class Status(Versioned, frozen=True, kw_only=True):
    role: Literal["prefill", "decode"]
    instance: str  # This id is new with each start of the replica, and the same in all its front processes.
    front: int = 0  # This is the index of the front process that answers.
    fronts: int = 1
    draining: bool  # A draining replica finishes what it has, and takes nothing more.
    model: str  # This is the served model's name.
    aliases: list[str] = []  # These are its other names.
    max_model_len: int
    # A prefiller can serve a decoder with equal settings. Each is a phrase, such as "kv_cache_dtype fp8".
    settings: list[str]
    # This is a digest of whatever else shapes an answer: the tokenizer, the template, parsers and defaults.
    text_settings: str = ""
    kv_cache_tokens: int  # This and the next are summed over DP ranks.
    max_num_seqs: int
    sequences: int  # This counts the running and waiting sequences of all routers.
    reports_cache: bool = False  # It has a prefix cache, and takes a WatchCache.
    # Only a prefiller reports the remaining fields.
    queued_tokens: int = 0  # This counts the tokens of prefills that are accepted and not finished.
    cached_queued_tokens: int = 0  # This sums their `Fill.cached_tokens`.
    accepted_tokens: int = 0  # This and the next two are totals since the start.
    filled_tokens: int = 0
    busy_seconds: float = 0  # A prefiller is busy while it has a prefill request.


class Message(msgspec.Struct, array_like=True, gc=False):
    """The router numbers each link's calls. A message about a call that has ended is ignored."""

    call: int


# A router sends these.


class Poll(Message, tag=0):
    """Asks for a Report. It belongs to no call."""


class Generate(Message, tag=1):
    """Starts a call on a decoder, which lasts until an End or a Failure."""

    path: str  # This is the API's route, such as "/v1/chat/completions".
    body: bytes
    tenant: str  # This selects the prefix cache. It is any text that differs between clients who stay apart.
    # The next two are the same in each run of a request. The reply's ids and times are made from them.
    id: str
    created: int
    journal: bytes = b""  # To resume a request, this joins the `journal` of all its Events so far.
    headers: dict[str, str] = {}  # These are the request's id and its trace context.
    is_retry: bool = False  # The decoder sends Received before it looks at the body.
    # If this is set, and the prompt could have a cached prefix, the decoder sends CacheChanges since this
    # version and then Prepared, and waits for Proceed.
    cache_version: int | None = None


class Fill(Message, tag=2):
    """Starts a call on a prefiller. After a Failure the order is unused, and may go elsewhere. Otherwise
    Accepted comes at once, and a PrefillResult later. An order that may have been accepted needs a Reissue:
    if it is sent again, the decoder refuses the second claim."""

    order: bytes
    headers: dict[str, str] = {}
    cached_tokens: int = 0  # The router expects the prefiller to have this many of the prompt's tokens.


class Cancel(Message, tag=3):
    """Ends a call, with no answer."""


class Pause(Message, tag=4):
    """The client's socket is full. The decoder makes no tokens for the call until an Unpause."""


class Unpause(Message, tag=5):
    pass


class Reissue(Message, tag=6):
    """If the sequence still waits for its KV cache, a new PrefillRequest for it follows."""

    sequence: int


class WatchCache(Message, tag=16):
    """Asks for CacheChanges from `version` on, for as long as the link lasts. It belongs to no call."""

    version: int


class Proceed(Message, tag=17):
    """Answers Prepared. A router that prefers another decoder sends Cancel instead."""

    # A decoder that has cached all of a prompt but at most this many tokens computes those itself.
    max_local_prefill_tokens: int


# A replica sends these.


class Report(Message, tag=7):
    status: Status


class Received(Message, tag=8):
    """Tells a decoder that the request may have killed from one that was dead already."""


class Accepted(Message, tag=9):
    """The engine has the call's work."""


class PrefillRequest(Message, tag=10):
    """The decoder has reserved pages for one sequence, and asks for its KV cache. The C++ API calls this an
    order. Another follows for the same sequence after a Reissue or a preemption."""

    sequence: int
    tokens: int
    prefixes: list[int]  # Each hashes the cache salt and the tokens up to the end of one whole block.
    order: bytes


class Events(Message, tag=11):
    """New tokens. `data` has their server-sent events, and is empty if the reply is not streamed."""

    data: bytes
    journal: bytes  # This records the tokens, in a form that only a decoder reads.


class BodyPart(Message, tag=12):
    """The next bytes of a long reply that is not streamed. Other calls' messages pass between the parts."""

    data: bytes


class End(Message, tag=13):
    """The last events of a streamed reply, or the last bytes of any other."""

    data: bytes
    streamed: bool
    # These are for the log.
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    finish_reason: str | None = None


class PrefillResult(Message, tag=14):
    error: str | None = None
    worth_retrying: bool = True  # This is False if the prompt itself is the cause.


class Failure(Message, tag=15):
    status: int
    body: bytes  # The error has OpenAI's shape, whichever API the client used.


class CacheChanges(Message, tag=18):
    """Has the fields of the engine's record of this name, in include/shunter/engine.h. It belongs to no
    call."""

    version: int
    bucket_count: int
    pages: int
    needs_snapshots: bool
    buckets: dict[int, bytes]  # Each fingerprint takes 4 bytes, the lowest first.


class Prepared(Message, tag=19):
    """The decoder has tokenized the request, and reserved nothing yet. This describes its longest prompt."""

    tokens: int
    prefixes: list[int]  # These are as in PrefillRequest.


FROM_ROUTER = msgspec.msgpack.Decoder(
    list[Poll | WatchCache | Generate | Fill | Proceed | Cancel | Pause | Unpause | Reissue]
)
_Answer = Received | Prepared | Accepted | PrefillRequest | Events | BodyPart | End | PrefillResult | Failure
FROM_REPLICA = msgspec.msgpack.Decoder(list[Report | CacheChanges | _Answer])
