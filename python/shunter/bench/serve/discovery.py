"""What a server tells of its model before a run: the name, and the vocabulary to draw prompts from."""

import asyncio
import re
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
    max_model_len: object = None


class _Models(msgspec.Struct):
    data: list[_Model]


class _Text(msgspec.Struct):
    prompt: str


@dataclass(frozen=True)
class Server:
    model: str
    # Its list of models has `max_model_len`. Such servers follow vLLM's API, and so know `ignore_eos`.
    extends_openai: bool = False
    vocab_size: int | None = None
    words: tuple[str, ...] = ()  # Those that are one token each.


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
        tokenizer = _Tokenizer(session, endpoint, model)
        try:
            size = await tokenizer.size()
            return Server(model, True, size or None, await tokenizer.words(size) if words else ())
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


@dataclass(frozen=True)
class _Tokenizer:
    session: aiohttp.ClientSession
    endpoint: Endpoint
    model: str

    async def size(self) -> int:
        """The first id that has no text. It is 0 if the server has no tokenizer."""
        low, high = 0, LARGEST_VOCABULARY
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if await self._text(range(middle, middle + 1)) else (low, middle)
        return low

    async def words(self, size: int) -> tuple[str, ...]:
        runs = [range(size)[first : first + IDS_IN_A_REQUEST] for first in range(0, size, IDS_IN_A_REQUEST)]
        return tuple([word for run in runs for word in _REPEATED_WORD.findall(await self._text(run))])

    async def _text(self, ids: range) -> str:
        """Of each id twice, since a lone space may be stripped. Empty if the server refuses an id."""
        body = msgspec.json.encode({"model": self.model, "tokens": sorted([*ids, *ids])})
        async with (
            asyncio.timeout(self.endpoint.timeout),
            self.session.post(self.endpoint.detokenize_url, data=body, allow_redirects=False) as response,
        ):
            answer = await response.read()
        return "" if response.status == 400 else msgspec.json.decode(answer, type=_Text).prompt
