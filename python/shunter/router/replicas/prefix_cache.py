"""An estimate of what one prefiller has in its prefix cache."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence

from shunter.http.protocol import BLOCK_TOKENS

MAX_BLOCKS = 2**17  # This covers 8 million tokens, and takes about 16 MiB.


class PrefixCache:
    def __init__(self, kv_cache_tokens: int) -> None:
        self._capacity = min(max(kv_cache_tokens, 0) // BLOCK_TOKENS, MAX_BLOCKS)
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def add(self, prefixes: Sequence[int]) -> None:
        # Adding backwards makes LRU evict a prompt from its end, which lets `cached_tokens` bisect.
        for prefix in reversed(prefixes):
            self._blocks[prefix] = None
            self._blocks.move_to_end(prefix)
        while len(self._blocks) > self._capacity:
            self._blocks.popitem(last=False)

    def cached_tokens(self, prefixes: Sequence[int]) -> int:
        return BLOCK_TOKENS * bisect_left(prefixes, True, key=lambda prefix: prefix not in self._blocks)
