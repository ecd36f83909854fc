"""Dispatch and combine in plain PyTorch. Every rank draws all ranks' tokens from a seed, to check itself."""

from dataclasses import dataclass

import torch

FP8 = torch.float8_e4m3fn


def dequantise(values, scales):
    if scales is None:
        return values.float()
    # Rounding to BF16 hides the last bit of a scale, which depends on how a device divides.
    return (values.float() * scales.repeat_interleave(128, -1)[..., : values.shape[-1]]).bfloat16().float()


def run_expert(expert, rows):
    """A different function for each expert, so that a row in the wrong place shows."""
    return (rows.float() * ((expert % 13 + 2) / 8)).bfloat16()


@dataclass
class Batch:
    """One rank's tokens. FP8 holds them exactly, and float32 holds each weighted result exactly."""

    quantised: torch.Tensor
    scales: torch.Tensor
    experts: torch.Tensor
    weights: torch.Tensor

    @property
    def values(self):
        return dequantise(self.quantised, self.scales).bfloat16()

    def first(self, tokens):
        return Batch(*(tensor[:tokens] for tensor in vars(self).values()))

    def on(self, device):
        """The arguments of dispatch."""
        return self.values.to(device), self.experts.to(device), self.weights.to(device)

    def combined(self, lost_experts=()):
        sums = torch.zeros(self.quantised.shape)
        for experts, weights in zip(self.experts.T, self.weights.T, strict=True):
            absent = torch.isin(experts, torch.tensor([-1, *lost_experts]))
            sums += run_expert(experts[:, None], self.values) * weights.masked_fill(absent, 0)[:, None]
        return sums


def draw_batches(seed, token_counts, hidden, experts, top_k, repeats=True):
    generator = torch.Generator().manual_seed(seed)

    def draw(tokens):
        def integers(low, high, columns):
            return torch.randint(low, high, (tokens, columns), generator=generator)

        quantised = integers(-14, 15, hidden) * 32.0
        quantised[:, ::128] = 448  # So each block's scale is the one drawn below.
        choices = integers(0, experts, top_k)
        if not repeats:
            choices = torch.rand(tokens, experts, generator=generator).argsort(1)[:, :top_k]
        return Batch(
            quantised.to(FP8),
            2.0 ** integers(-10, -7, -(-hidden // 128)),
            choices.masked_fill(integers(0, 8, top_k) == 0, -1).contiguous(),
            integers(1, 16, top_k) / 16,
        )

    return [draw(tokens) for tokens in token_counts]


def tokens_for(expert, batches):
    """For each source rank, the numbers of its tokens that chose `expert`."""
    return [(batch.experts == expert).any(1).nonzero()[:, 0] for batch in batches]


def rows_for(expert, batches):
    return torch.cat([b.values[t] for b, t in zip(batches, tokens_for(expert, batches), strict=True)])


def check_rows_and_run_experts(rank, rows, batches):
    """Holds an ExpertRows against the reference, and returns the experts' output for it."""
    scales = None if rows.scales is None else rows.scales.cpu()
    values = dequantise(rows.values.cpu(), scales).flatten(0, -2)
    results = torch.full(values.shape, torch.nan, dtype=torch.bfloat16)
    for local, (start, count) in enumerate(zip(rows.starts.tolist(), rows.counts.tolist(), strict=True)):
        expert, span = rank * len(rows.counts) + local, slice(start, start + count)
        assert_same(values[span], rows_for(expert, batches).float())
        sources = tokens_for(expert, batches)
        if rows.tokens is not None:
            assert rows.tokens.flatten()[span].tolist() == torch.cat(sources).tolist()
        if rows.spans is not None:
            sizes = [len(tokens) for tokens in sources]
            assert rows.spans[local].tolist() == [[size, sum(sizes[:r])] for r, size in enumerate(sizes)]
        results[span] = run_expert(expert, values[span])
    return results.view(rows.values.shape).to(rows.values.device)


def assert_same(actual, expected, rtol=0, atol=0):
    """torch.testing would do, but its first call costs each process seconds of imports."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), (
        f"{actual} is not like {expected}"
    )
    wrong = ~torch.isclose(actual.cpu(), expected, rtol, atol)
    assert not wrong.any(), f"at {wrong.nonzero()[:4].tolist()}: {actual.cpu()[wrong]} for {expected[wrong]}"


def assert_combined(actual, expected, mode="decode"):
    if mode == "decode":
        assert_same(actual, expected.bfloat16())
    else:  # Partial sums are rounded to BF16 on the way.
        assert_same(actual.float(), expected, rtol=2**-7, atol=2**-5)


def checked_step(exchange, batches, mode="decode"):
    rank = exchange.group.rank
    rows = exchange.dispatch(*batches[rank].on(exchange.device))
    output = exchange.combine(check_rows_and_run_experts(rank, rows, batches))
    assert_combined(output, batches[rank].combined(), mode)
