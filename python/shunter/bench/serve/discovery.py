"""What a server tells of its model before a run: the name, and the vocabulary to draw prompts from."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import aiohttp
import msgspec

from shunter._core import Error
from shunter.bench.serve.client import open_session
from shunter.bench.serve.endpoint import Endpoint
from shunter.bench.serve.stream import error_message

LARGEST_VOCABULARY = 1 << 22
IDS_IN_A_REQUEST = 4096
# Each token is detokenised twice in a row, so one that is a space and a whole word shows as a repeated word.
_REPEATED_WORD = re.compile(r" ([^\W\d_]+) \1")


class _Model(msgspec.Struct):
    id: str
    owned_by: object = None
    max_model_len: object = None


class _Models(msgspec.Struct):
    data: list[_Model]


class _Text(msgspec.Struct):
    prompt: str


@dataclass(frozen=True)
class Server:
    model: str
    # A server whose list of models has `max_model_len` follows vLLM's API, and so knows `ignore_eos`.
    extends_openai: bool = False
    vocab_size: int | None = None
    words: tuple[str, ...] = ()  # Each of these words is one token.


async def discover(endpoint: Endpoint, model: str | None, *, vocabulary: bool, words: bool) -> Server:
    """The vocabulary comes from /detokenize, since an id past its end in a prompt can crash other engines."""
    async with open_session(endpoint) as session:
        try:
            first = await _first_model(session, endpoint)
        except Error:
            if model is None:
                raise
            return Server(model)
        model = model or first.id
        if first.max_model_len is None:
            return Server(model)
        if not vocabulary:
            return Server(model, extends_openai=True)
        probe = _Probe(session, endpoint, model)
        try:
            size = await _count_ids(probe.has_text)
            whole_words = await probe.words(size) if words else ()
            if not size and not words and first.owned_by == "shunter":  # Shunter may have no tokenizer.
                size = await _count_ids(probe.is_accepted)
            return Server(model, extends_openai=True, vocab_size=size or None, words=whole_words)
        except (TimeoutError, aiohttp.ClientError, msgspec.DecodeError):
            return Server(model, extends_openai=True)


async def _first_model(session: aiohttp.ClientSession, endpoint: Endpoint) -> _Model:
    url = endpoint.models_url
    try:
        async with asyncio.timeout(endpoint.timeout), session.get(url, allow_redirects=False) as response:
            body = await response.read()
    except TimeoutError as error:
        raise Error(f"{url} did not answer within {endpoint.timeout:g} s") from error
    except aiohttp.ClientError as error:
        raise Error(f"cannot reach {url}: {error}") from error
    if response.status != 200:
        advice = "give --api-key" if response.status == 401 else "check --base-url, or give --model"
        raise Error(f"{url} answered {response.status} ({error_message(body)}); {advice}")
    try:
        return msgspec.json.decode(body, type=_Models).data[0]
    except (ValueError, IndexError) as error:
        raise Error(f"{url} lists no model; check --base-url, or give --model") from error


async def _count_ids(exists: Callable[[int], Awaitable[bool]]) -> int:
    """The first id that does not exist. It is 0 if the server's answers are the same for every id."""
    low, high = 0, LARGEST_VOCABULARY
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if await exists(middle) else (low, middle)
    return low if low < LARGEST_VOCABULARY else 0


@dataclass(frozen=True)
class _Probe:
    session: aiohttp.ClientSession
    endpoint: Endpoint
    model: str

    async def has_text(self, token: int) -> bool:
        return bool(await self._text(range(token, token + 1)))

    async def is_accepted(self, token: int) -> bool:
        return await self._post(self.endpoint.url, prompt=[token], max_tokens=1) is not None

    async def words(self, size: int) -> tuple[str, ...]:
        runs = [range(size)[first : first + IDS_IN_A_REQUEST] for first in range(0, size, IDS_IN_A_REQUEST)]
        return tuple([word for run in runs for word in _REPEATED_WORD.findall(await self._text(run))])

    async def _text(self, ids: range) -> str:
        """Decodes each id twice, since a lone space may be stripped. A refused id gives no text."""
        answer = await self._post(self.endpoint.detokenize_url, tokens=sorted([*ids, *ids]))
        return "" if answer is None else msgspec.json.decode(answer, type=_Text).prompt

    async def _post(self, url: str, **fields: object) -> bytes | None:
        """The answer's body, or None if the server refuses the fields."""
        body = msgspec.json.encode({"model": self.model} | fields)
        async with (
            asyncio.timeout(self.endpoint.timeout),
            self.session.post(url, data=body, allow_redirects=False) as response,
        ):
            if response.status == 400:
                return None
            response.raise_for_status()
            return await response.read()
