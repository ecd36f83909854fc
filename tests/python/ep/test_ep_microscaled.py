"""Dispatch in MXFP8, MXFP4 and NVFP4, byte for byte against PyTorch."""

import pytest
import torch

from ep_ranks import in_threads, thread_exchanges, thread_groups
from ep_reference import assert_same
from quantized_rows import FORMATS, decode, encode
from shunter import InvalidInput, ep

EXPERTS, TOP_K, TOKENS = 8, 3, 9
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def draw(seed, hidden):
    """Groups of many sizes, among them zeros, and rows of many sizes."""
    generator = torch.Generator().manual_seed(seed)
    powers = torch.randint(-12, 3, (TOKENS, hidden // 16, 1), generator=generator)
    sizes = 2.0**powers * (powers != 0) * 2.0 ** torch.randint(-9, 9, (TOKENS, 1, 1), generator=generator)
    values = (torch.randn(TOKENS, hidden // 16, 16, generator=generator) * sizes).flatten(1).bfloat16()
    values[3] = 0
    return values, torch.rand(TOKENS, EXPERTS, generator=generator).argsort(1)[:, :TOP_K].contiguous()


def check_rows(rank, rows, batches, form):
    local = len(rows.counts)
    for index, (start, count) in enumerate(zip(rows.starts.tolist(), rows.counts.tolist(), strict=True)):
        sent = torch.cat([values[(experts == rank * local + index).any(1)] for values, experts in batches])
        values, scales = encode(sent, form)
        assert_same(rows.values[start : start + count].view(torch.uint8), values.view(torch.uint8))
        assert_same(rows.scales[start : start + count], scales.view(torch.int32))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("hidden", [128, 1152, 7168])
def test_dispatch_quantises_as_the_reference_does(device, form, hidden):
    sizes = {"hidden": hidden, "experts": EXPERTS, "top_k": TOP_K, "max_tokens": TOKENS}
    exchange = ep.Exchange(thread_groups(1, device)[0], payload=form, **sizes)
    batch = draw(hidden, hidden)
    check_rows(0, exchange.dispatch(*(tensor.to(device) for tensor in batch)), [batch], form)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(("mode", "prequantised"), [("decode", False), ("decode", True), ("prefill", False)])
def test_rows_cross_between_nodes_and_their_results_come_back(form, mode, prequantised):
    hidden = 384
    batches = [draw(rank, hidden) for rank in range(4)]

    def run(exchange):
        values, experts = batches[exchange.group.rank]
        codes, scales = encode(values, form)
        if prequantised:
            exchange.dispatch_send(codes, experts, scales=scales.view(torch.int32))
        else:
            exchange.dispatch_send(values, experts)
        rows = exchange.dispatch_receive(exchange.empty_rows(column_major_scales=prequantised))
        check_rows(exchange.group.rank, rows, batches, form)
        results = decode(rows.values, rows.scales.contiguous().view(torch.uint8), form).bfloat16()
        output = exchange.combine(results).float()
        assert_same(output, TOP_K * decode(codes, scales, form), rtol=2**-6)
        assert (output / TOP_K - values).norm() < (0.04 if form == "mxfp8" else 0.15) * values.float().norm()

    sizes = {"hidden": hidden, "experts": EXPERTS, "top_k": TOP_K, "max_tokens": TOKENS}
    in_threads(run, thread_exchanges(thread_groups(4, ranks_per_node=2), mode=mode, payload=form, **sizes))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", ["fp8", "fp8_power_of_two", *FORMATS])
def test_a_value_that_is_not_finite_shows_in_its_own_rows_scales(device, form):
    hidden = 384
    exchange = ep.Exchange(
        thread_groups(1, device)[0], payload=form, hidden=hidden, experts=1, top_k=1, max_tokens=TOKENS
    )
    experts = torch.zeros(TOKENS, 1, dtype=torch.int32, device=device)
    clean = draw(0, hidden)[0]
    spoilt = clean.clone()
    spoilt[1, 0], spoilt[4, 200], spoilt[6, 383] = torch.nan, torch.inf, -torch.inf
    expected, found = (exchange.dispatch(values.to(device), experts) for values in (clean, spoilt))

    others = spoilt.isfinite().all(1)
    for one, other in ((found.values, expected.values), (found.scales, expected.scales)):
        assert torch.equal(one.view(torch.uint8).cpu()[others], other.view(torch.uint8).cpu()[others])
    # The scale must tell: FP4 has no NaN, and some kernels read FP8's as a number.
    scales = found.scales.cpu()
    if form == "nvfp4":
        scales = scales.view(torch.float32)[:, -1:]
    elif form in FORMATS:
        scales = scales.view(torch.float8_e8m0fnu).float()
    assert torch.equal(scales.isfinite().all(1), others)


def test_a_width_that_tiles_of_scales_do_not_divide_is_refused():
    with pytest.raises(InvalidInput, match="multiple of 128, but is 160"):
        ep.Exchange(thread_groups(1)[0], hidden=160, experts=1, top_k=1, max_tokens=1, payload="nvfp4")
