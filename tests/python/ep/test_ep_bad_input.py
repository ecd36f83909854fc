"""Wrong input to shunter.ep gives an error with the values, and leaves the exchange usable."""

import re
from dataclasses import replace

import pytest
import torch

from ep_ranks import in_threads, thread_exchanges, thread_groups
from ep_reference import FP8, assert_combined, check_rows_and_run_experts, checked_step, draw_batches
from shunter import Error, InvalidInput, ep

SIZES = {"hidden": 32, "experts": 4, "top_k": 2, "max_tokens": 8}
(BATCH,) = draw_batches(0, [4], 32, 4, 2)


def refused(message, kind=InvalidInput):
    return pytest.raises(kind, match=re.escape(message))


def bf16(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


@pytest.fixture
def exchange():
    with ep.Exchange(thread_groups(1)[0], **SIZES) as exchange:
        yield exchange


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"values": bf16(4, 48)}, "values must be [4, 32] of torch.bfloat16 on cpu, but is [4, 48]"),
        ({"values": torch.zeros(4, 32)}, "but is [4, 32] of torch.float32"),
        ({"values": bf16(4, 32).to("meta")}, "on cpu, but is [4, 32] of torch.bfloat16 on meta"),
        ({"values": bf16(128)}, "values must be a tensor of two dimensions, but is [128]"),
        ({"values": [[0.0] * 32] * 4}, "but is list"),
        ({"values": bf16(4, 64)[:, :32]}, "values must be contiguous, but [4, 32] has strides [64, 1]"),
        ({"values": bf16(129)[1:].view(4, 32)}, "values must be aligned to 16 bytes"),
        ({"experts": BATCH.experts[:3]}, "experts must be [4, 2] of torch.int64 on cpu, but is [3, 2]"),
        ({"experts": BATCH.experts.short()}, "but is [4, 2] of torch.int16"),
        ({"experts": None}, "but is NoneType"),
        ({"weights": bf16(4, 2)}, "weights must be [4, 2] of torch.float32"),
        ({"scales": torch.ones(4, 1)}, "but the payload is plain"),
        ({"live": torch.tensor([2])}, "live must be [1] of torch.int32"),
        ({"tags": torch.zeros(4, 4, dtype=torch.uint8)}, "tags must be [4, 0]"),
    ],
)
def test_dispatch_send(exchange, wrong, message):
    with refused(message):
        exchange.dispatch_send(**{"values": BATCH.values, "experts": BATCH.experts} | wrong)
    checked_step(exchange, [BATCH])


def test_too_many_tokens(exchange):
    with pytest.raises(InvalidInput, match=r"\b9\b.*\b8\b|\b8\b.*\b9\b"):
        exchange.dispatch_send(bf16(9, 32), torch.zeros(9, 2, dtype=torch.int32))
    checked_step(exchange, [BATCH])


def test_each_later_half_can_be_called_again_after_a_refusal(exchange):
    exchange.dispatch_send(*BATCH.on("cpu"))
    rows = exchange.empty_rows(10, sources=True)
    for wrong, message in [
        ({"values": rows.values.to(FP8)}, "rows.values must be [10, 32] of torch.bfloat16"),
        ({"values": bf16(3, 8, 32)}, "rows for 4 local experts, but is [3, 8, 32]"),
        ({"scales": torch.ones(10, 1)}, "the payload is plain"),
        ({"counts": rows.counts[:3]}, "rows.counts must be [4]"),
        ({"tokens": rows.tokens[:9]}, "rows.tokens must be [10]"),
    ]:
        with refused(message):
            exchange.dispatch_receive(replace(rows, **wrong))
    with refused("combine_send must follow dispatch_receive"):
        exchange.combine_send(bf16(10, 32))
    results = check_rows_and_run_experts(0, exchange.dispatch_receive(rows), [BATCH])

    with refused("results has 9 rows, but dispatch may have delivered 10"):
        exchange.combine_send(results[:9])
    with refused("results must be [10, 32] of torch.bfloat16 on cpu, but is [4, 8, 32]"):
        exchange.combine_send(bf16(4, 8, 32))
    with refused("packed rows from its start, but results is [15, 32] at byte 64"):
        exchange.combine_send(exchange.results[1:])
    exchange.combine_send(results)
    with refused("out must be [4, 32] of torch.bfloat16 on cpu, but is [3, 32]"):
        exchange.combine_receive(out=bf16(3, 32))
    assert_combined(exchange.combine_receive(), BATCH.combined())


def test_results_in_place_cannot_have_a_stride(exchange):
    exchange.dispatch(*BATCH.on("cpu"), rows=exchange.empty_rows(expert_stride=4))
    with refused("packed rows from its start, but results is [4, 4, 32] at byte 0"):
        exchange.combine_send(exchange.results.view(4, 4, 32))


def test_fp8_rows_need_their_scales():
    exchange = ep.Exchange(thread_groups(1)[0], **SIZES, payload="fp8")
    exchange.dispatch_send(*BATCH.on("cpu"))
    with refused("rows.scales must be [16, 1] of torch.float32 on cpu, but is NoneType"):
        exchange.dispatch_receive(replace(exchange.empty_rows(16), scales=None))


def test_halves_out_of_order(exchange):
    with pytest.raises(InvalidInput, match="dispatch_receive"):
        exchange.dispatch_receive()
    checked_step(exchange, [BATCH])


def test_an_expert_out_of_range_is_reported_once(exchange):
    experts = BATCH.experts.clone()
    experts[2, 1] = 77
    with refused("77"):
        exchange.combine(exchange.dispatch(BATCH.values, experts).values)
    checked_step(exchange, [BATCH])


def test_rows_that_do_not_fit_fail_every_rank_until_they_start_afresh():
    batches = draw_batches(1, [8, 8], 32, 4, 2)

    def run(exchange):
        rank = exchange.group.rank
        rows = exchange.empty_rows(1 if rank == 1 else None)
        with pytest.raises(ep.RankFailure) as failure:
            exchange.combine(exchange.dispatch(*batches[rank].on("cpu"), rows=rows).values)
        assert failure.value.ranks == [1]
        exchange.mask([])
        checked_step(exchange, batches)

    in_threads(run, thread_exchanges(thread_groups(2), **SIZES))


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"mode": "train"}, "mode must be one of decode, prefill, but is 'train'"),
        ({"payload": "fp4"}, "but is 'fp4'"),
        ({"dtype": torch.float16}, "but is torch.float16"),
        ({"hidden": 100}, "100"),
    ],
)
def test_options(wrong, message):
    with refused(message):
        ep.Exchange(thread_groups(1)[0], **SIZES | wrong)


def test_ranks_that_disagree_all_learn_the_values():
    def run(group):
        with pytest.raises(Error, match=r"32.*48|48.*32"):
            ep.Exchange(group, **SIZES | {"hidden": [32, 48][group.rank]})

    in_threads(run, thread_groups(2))


def test_groups():
    with refused("device must be cpu or cuda, but is meta"):
        ep.Group.of_threads(2, device="meta")
    with refused("call torch.distributed.init_process_group first"):
        ep.Group.from_process_group(device="cpu")
    with pytest.raises(Error, match=r"ranks? 1"):
        ep.Group(0, 2, ep.gather_between_threads(2, timeout=0.05)[0], device="cpu")


def test_an_error_in_the_all_gather_reaches_the_caller():
    def all_gather(mine):
        raise ConnectionError("the store is gone")

    with refused("the store is gone", ConnectionError):
        ep.Group(0, 2, all_gather, device="cpu")


def test_a_closed_exchange(exchange):
    exchange.close()
    with refused("the exchange is closed", Error):
        exchange.dispatch_send(*BATCH.on("cpu"))


def test_one_ranks_bad_option_is_raised_on_all():
    def construct(group):
        with refused("rank 1: dtype must be torch.bfloat16"):
            ep.Exchange(group, **SIZES, dtype=torch.float16 if group.rank else torch.bfloat16)

    in_threads(construct, thread_groups(2))


def test_a_call_that_its_second_half_refuses_has_no_effect(exchange):
    with refused("values must be"):
        exchange.dispatch(
            BATCH.values, BATCH.experts, rows=replace(exchange.empty_rows(), values=bf16(8, 16))
        )
    rows = exchange.dispatch(BATCH.values, BATCH.experts)
    with refused("add must be [4, 32]"):
        exchange.combine(rows.values, add=bf16(3, 32))
    assert exchange.combine(rows.values).shape == (4, 32)
