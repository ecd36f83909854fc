"""`speculative_config`, in vLLM's form."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from shunter._core import InvalidInput

EXAMPLE = '{"method": "mtp", "num_speculative_tokens": 1}'
MAX_DRAFTS = 7


class SpeculativeConfig(msgspec.Struct, forbid_unknown_fields=True):
    method: str
    num_speculative_tokens: Annotated[int, msgspec.Meta(ge=1, le=MAX_DRAFTS)] = 1
    # This is a folder or a hub name. With None, the served model's own MTP layer drafts.
    model: str | None = None
    synthetic_acceptance_rate: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None


def parse_speculative_config(given: str | Mapping[str, Any]) -> SpeculativeConfig:
    try:
        if isinstance(given, str):
            config = msgspec.json.decode(given, type=SpeculativeConfig)
        else:
            config = msgspec.convert(given, SpeculativeConfig)
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise InvalidInput(f"speculative_config must be like {EXAMPLE}: {error}") from error
    if config.method != "mtp":
        raise InvalidInput(f'speculative_config: method is "{config.method}", but must be "mtp"')
    return config
