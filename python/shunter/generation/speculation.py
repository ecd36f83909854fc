"""`speculative_config`, in vLLM's form."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from shunter._core import InvalidInput

EXAMPLE = '{"method": "mtp", "num_speculative_tokens": 1}'
METHODS = ("mtp", "ngram")
MAX_DRAFTS = 7
# Short matches find more drafts, and long ones tell apart the places that end alike.
DEFAULT_NGRAMS = (3, 16)

NgramSize = Annotated[int, msgspec.Meta(ge=1, le=64)]


class SpeculativeConfig(msgspec.Struct, forbid_unknown_fields=True):
    method: str
    num_speculative_tokens: Annotated[int, msgspec.Meta(ge=1, le=MAX_DRAFTS)] = 1
    # This is a folder or a hub name. With None, the served model's own MTP layer drafts.
    model: str | None = None
    prompt_lookup_min: NgramSize | None = None
    prompt_lookup_max: NgramSize | None = None
    enable_adaptive_verification: bool | None = None
    synthetic_acceptance_rate: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None

    @property
    def ngram_sizes(self) -> tuple[int, int]:
        """The fewest and the most tokens that are matched, or zeros with MTP. One alone stands for both."""
        if self.method != "ngram":
            return 0, 0
        least, most = self.prompt_lookup_min, self.prompt_lookup_max
        return least or most or DEFAULT_NGRAMS[0], most or least or DEFAULT_NGRAMS[1]

    def engine_options(self) -> dict[str, object]:
        """All but `model`, which may need a download."""
        least, most = self.ngram_sizes
        return {
            "num_speculative_tokens": self.num_speculative_tokens,
            "prompt_lookup_min": least,
            "prompt_lookup_max": most,
            "enable_adaptive_verification": self.enable_adaptive_verification,
            "synthetic_acceptance_rate": self.synthetic_acceptance_rate,
        }


def parse_speculative_config(given: str | Mapping[str, Any]) -> SpeculativeConfig:
    try:
        if isinstance(given, str):
            config = msgspec.json.decode(given, type=SpeculativeConfig)
        else:
            config = msgspec.convert(given, SpeculativeConfig)
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise InvalidInput(f"speculative_config must be like {EXAMPLE}: {error}") from error
    if config.method not in METHODS:
        raise InvalidInput(f'speculative_config: method is "{config.method}", but must be "mtp" or "ngram"')
    for key in ("model",) if config.method == "ngram" else ("prompt_lookup_min", "prompt_lookup_max"):
        if getattr(config, key) is not None:
            raise InvalidInput(f'speculative_config: the method "{config.method}" takes no {key}')
    least, most = config.ngram_sizes
    if least > most:
        raise InvalidInput(
            f"speculative_config: prompt_lookup_min is {least}, which is above prompt_lookup_max {most}"
        )
    return config
