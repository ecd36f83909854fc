"""Where requests go, and what they look like."""

import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from shunter._core import InvalidInput
from shunter.bench.serve.conversation import Prompt

_ROUTE = re.compile(r"(/chat)?/completions$")


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    base_url: str
    path: str
    api_key: str | None
    timeout: float  # Seconds for a whole request.
    extra_body: dict[str, object]

    def __post_init__(self) -> None:
        if not _is_http(self.base_url):
            raise InvalidInput(f"--base-url must be like http://127.0.0.1:8000, but is {self.base_url!r}")
        if not (self.path.startswith("/") and _ROUTE.search(self.path)):
            raise InvalidInput(
                f"--endpoint must be like /v1/completions or /v1/chat/completions, but is {self.path!r}"
            )
        if self.api_key and not self.api_key.isprintable():
            raise InvalidInput("the API key has a line break or another control character in it")
        if "@" in urlsplit(self.base_url).netloc:
            raise InvalidInput("--base-url cannot hold a user or a password; give --api-key")

    @property
    def is_chat(self) -> bool:
        return self.path.endswith("/chat/completions")

    @property
    def url(self) -> str:
        base = self.base_url.rstrip("/")
        # OpenAI's clients take a base that ends in /v1, so people paste that.
        return (base.removesuffix("/v1") if self.path.startswith("/v1/") else base) + self.path

    @property
    def models_url(self) -> str:
        return _ROUTE.sub("/models", self.url)

    @property
    def detokenize_url(self) -> str:
        return self.models_url.removesuffix("/models").removesuffix("/v1") + "/detokenize"

    def body(self, model: str, prompt: Prompt, output_len: int) -> dict[str, object]:
        body: dict[str, object] = {"model": model, "stream": True, "stream_options": {"include_usage": True}}
        if self.is_chat:
            body |= {"messages": prompt, "max_completion_tokens": output_len}
        else:
            body |= {"prompt": prompt, "max_tokens": output_len}
        return {name: value for name, value in (body | self.extra_body).items() if value is not None}


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
