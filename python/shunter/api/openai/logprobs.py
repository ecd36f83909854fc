"""How OpenAI's APIs write a token and its log-probability."""

from functools import lru_cache

from shunter.text.tokenizer import Tokenizer

MIN_LOGPROB = -9999.0  # JSON has no infinity, and this is OpenAI's stand-in.
CACHED_TOKENS = 1 << 18  # This is about the largest vocabulary.


def finite(logprob: float) -> float:
    return logprob if logprob > MIN_LOGPROB else MIN_LOGPROB


@lru_cache(CACHED_TOKENS)
def token_name(token: int, tokenizer: Tokenizer | None) -> str:
    """A completion uses names as keys, so tokens that are not whole text must still get different ones."""
    data = tokenizer.token_bytes(token) if tokenizer else b""
    try:
        return data.decode() or f"token_id:{token}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
