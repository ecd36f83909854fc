"""DeepEP's normal mode. T is tokens, H hidden, K top-k, R ranks, E experts and N the tokens that arrive.

A token arrives once a rank, so the exchange has one "expert" a rank, and the real routing travels as tags.
"""

from dataclasses import dataclass
from typing import TypeAlias

import torch

from shunter import ep
from shunter._core import InvalidInput
from shunter.compat.deep_ep import routing
from shunter.compat.deep_ep.config import Config
from shunter.compat.deep_ep.events import EventOverlap, finish, wait_for
from shunter.compat.deep_ep.exchange_pool import ExchangePool, ExchangeShape, ExchangeSlot
from shunter.ep.layout import Payload
from shunter.ep.tensors import ROW_ALIGNMENT, address, is_capturing, require_matrix, require_tensor

Tokens: TypeAlias = torch.Tensor | tuple[torch.Tensor, torch.Tensor]
TOKEN_STEP = 256  # An exchange starts with room for this many tokens, and grows by multiples of it.


@dataclass(frozen=True)
class NormalHandle:
    slot: ExchangeSlot
    dispatch_id: int
    tokens: int
    # Combine raises this once the step is complete, so that the other ranks are not left waiting.
    error: str | None
    # [T, 1] of bool: the tokens with an expert id out of range. It is set in a CUDA graph, which cannot
    # raise.
    invalid_tokens: torch.Tensor | None


def round_up(count: int, step: int) -> int:
    return -(-count // step) * step


class NormalMode:
    """The normal-mode methods of Buffer."""

    rank: int
    group_size: int
    _pool: ExchangePool

    def get_dispatch_layout(
        self,
        topk_idx: torch.Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor, torch.Tensor, EventOverlap]:
        """Returns the tokens for each rank, node and expert, then which ranks get each token, and an event.

        The counts are [R], [nodes] or None on one node, and [E], of int32. The fourth is [T, R] of bool.

        Args:
            topk_idx: [T, K] of int64 or int32. -1 is no expert.
        """
        tokens, _ = require_matrix("topk_idx", topk_idx)
        ranks, per_node = self.group_size, self._pool.group(topk_idx.device).ranks_per_node
        wait_for(previous_event)
        in_rank = routing.token_in_rank(topk_idx, num_experts, ranks)
        for_nodes = None
        if per_node < ranks:
            in_node = in_rank.reshape(tokens, ranks // per_node, per_node).any(2)
            for_nodes = in_node.sum(0, dtype=torch.int32)
        for_experts = routing.count_choices(topk_idx, num_experts)
        return in_rank.sum(0, dtype=torch.int32), for_nodes, for_experts, in_rank, finish(async_finish)

    def dispatch(
        self,
        x: Tokens,
        handle: NormalHandle | None = None,
        num_tokens_per_rank: torch.Tensor | None = None,
        num_tokens_per_rdma_rank: torch.Tensor | None = None,
        is_token_in_rank: torch.Tensor | None = None,
        num_tokens_per_expert: torch.Tensor | None = None,
        topk_idx: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tokens, torch.Tensor, torch.Tensor | None, list[int], NormalHandle, EventOverlap]:
        """Returns (tokens, local expert ids, weights, each local expert's count, handle, event).

        The tensors are like `x`, `topk_idx` and `topk_weights`, with N rows in order of source rank. Another
        rank's expert has id -1 and weight 0.

        Args:
            x: [T, H] of bfloat16; or of float8_e4m3fn, paired with [T, up to H / 128] of float32 or int32.
            is_token_in_rank: [T, R] of bool, from `get_dispatch_layout`.
            num_tokens_per_expert: [E] of int32, from the same.
            topk_idx: [T, K] of int64 or int32.
            topk_weights: [T, K] of float32.
            expert_alignment: The counts are rounded up to a multiple of it.
            num_worst_tokens: If not 0, it is N, the counts are empty, and a CUDA graph can capture the call.
        """
        if handle is not None:
            raise InvalidInput("dispatch with an earlier handle, as in a backward pass, is not supported")
        if topk_idx is None or is_token_in_rank is None or num_tokens_per_expert is None:
            raise InvalidInput("dispatch needs topk_idx, is_token_in_rank and num_tokens_per_expert")
        values, scales = x if isinstance(x, tuple) else (x, None)
        (tokens, hidden), (_, top_k) = require_matrix("x", values), require_matrix("topk_idx", topk_idx)
        device, ranks, experts = values.device, self.group_size, len(num_tokens_per_expert)
        dtype = torch.bfloat16 if scales is None else torch.float8_e4m3fn
        address("x", values, (tokens, hidden), dtype, device, ROW_ALIGNMENT)
        require_tensor("is_token_in_rank", is_token_in_rank, (tokens, ranks), torch.bool, device)
        if expert_alignment < 1:
            raise InvalidInput(f"expert_alignment must be at least 1, but is {expert_alignment}")
        if is_capturing(device) and not num_worst_tokens:
            raise InvalidInput("a CUDA graph can capture dispatch only with num_worst_tokens")

        wait_for(previous_event)
        tags = routing.pack_tags(topk_idx, topk_weights, tokens, experts, device)
        choices = routing.rank_choices(is_token_in_rank, min(top_k, ranks))
        wire_scales = None if scales is None else routing.widen_scales(scales, values)
        payload: Payload = "plain" if scales is None else "fp8"
        shape = ExchangeShape(
            "prefill", payload, hidden, ranks, choices.shape[1], TOKEN_STEP, tags.shape[1], experts
        )
        slot = self._pool.take(shape, device)
        if self._pool.masked and (cut_off := sorted(set(slot.exchange.masked) - self._pool.masked)):
            raise InvalidInput(
                f"masking ranks {sorted(self._pool.masked)} cut ranks {cut_off} off too; "
                "in normal mode, mask whole nodes"
            )
        rows = self._send_and_receive(slot, shape, (values, choices, wire_scales, tags), num_worst_tokens)
        slot.state = "dispatched"

        local_experts = -(-experts // ranks)
        ids, weights = routing.unpack_tags(rows.tags, self.rank * local_experts, local_experts)
        error, invalid_tokens = None, None
        if is_capturing(device):
            invalid_tokens = routing.invalid_choices(topk_idx, experts).any(1, keepdim=True)
        else:
            error = routing.find_invalid_expert(topk_idx, experts)
            slot.exchange.check_ranks()  # That call has waited for the rows, so a rank's failure is known.
        counts = [] if num_worst_tokens else routing.count_choices(ids, local_experts).tolist()
        return (
            rows.values if scales is None else (rows.values, routing.narrow_scales(rows.scales, scales)),
            ids.to(topk_idx.dtype),
            None if topk_weights is None else weights,
            [round_up(count, expert_alignment) for count in counts],
            NormalHandle(slot, slot.dispatch_id, tokens, error, invalid_tokens),
            finish(async_finish),
        )

    def _send_and_receive(
        self, slot: ExchangeSlot, shape: ExchangeShape, tensors: tuple[torch.Tensor, ...], fixed_rows: int
    ) -> ep.ExpertRows:
        """Each rank votes its token count, so all learn together when the exchange has become too small."""
        tokens = len(tensors[0])
        while True:
            exchange = slot.on_current_stream()
            capturing = is_capturing(exchange.device)
            if capturing and tokens > exchange.max_tokens:
                raise InvalidInput(f"dispatch {tokens} tokens once on every rank before capturing that many")
            sent = tokens if tokens <= exchange.max_tokens else 0
            values, choices, scales, tags = (None if tensor is None else tensor[:sent] for tensor in tensors)
            exchange.dispatch_send(values, choices, scales=scales, tags=tags, vote=tokens)
            most = tokens if capturing else exchange.wait_for_counts().largest_vote
            if most <= exchange.max_tokens:
                break
            exchange.dispatch_receive()
            # A graph may still replay this exchange, so its step must end.
            exchange.combine(exchange.results)
            self._pool.grow(slot, shape, round_up(max(most, exchange.max_tokens * 3 // 2), TOKEN_STEP))
        if not fixed_rows:
            return exchange.dispatch_receive()
        rows = exchange.empty_rows(fixed_rows)
        assert rows.tags is not None
        rows.tags.fill_(0xFF)  # Rows that no token fills then choose expert -1.
        return exchange.dispatch_receive(rows)

    def combine(
        self,
        x: torch.Tensor,
        handle: NormalHandle,
        topk_weights: torch.Tensor | None = None,
        bias: torch.Tensor | tuple[torch.Tensor, torch.Tensor] | None = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[torch.Tensor, None, EventOverlap]:
        """Returns (each token's unweighted sum over ranks, None, event). The sums are [T, H] of bfloat16.

        Args:
            x: [N, H] of bfloat16.
            bias: One or two [T, H] of bfloat16, added to the sums.
        """
        if topk_weights is not None:
            raise InvalidInput("combining topk_weights, as in a backward pass, is not supported")
        slot = handle.slot
        slot.require(handle.dispatch_id, "dispatched")
        biases = [term for term in (bias if isinstance(bias, tuple) else (bias,)) if term is not None]
        for term in biases:
            shape = (handle.tokens, slot.exchange.hidden)
            address("bias", term, shape, torch.bfloat16, slot.exchange.device, ROW_ALIGNMENT)

        wait_for(previous_event)
        exchange = slot.on_current_stream()
        exchange.combine_send(x)
        slot.state = "free"
        sums = exchange.combine_receive(add=sum(biases[1:], biases[0]) if biases else None)
        if handle.error:
            raise InvalidInput(handle.error)
        if handle.invalid_tokens is not None:
            sums.masked_fill_(handle.invalid_tokens, torch.nan)
        return sums, None, finish(async_finish)
