"""shunter.ep.AllReduce against PyTorch."""

import pytest
import torch

import ep_scenarios
from ep_ranks import WAIT_SECONDS, in_processes, in_threads, thread_groups
from shunter import InvalidInput, ep

HIDDEN = 200


def all_reduces(ranks, device="cpu", **options):
    options = {"hidden": HIDDEN, "max_tokens": 12, "one_shot_tokens": 4, "timeout": WAIT_SECONDS} | options
    groups = thread_groups(ranks, device, **({"sms": 8} if device == "cuda" else {}))
    return in_threads(lambda group: ep.AllReduce(group, **options), groups)


def random_rows(*shape, device="cpu"):
    return torch.randn(*shape, HIDDEN, generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)


def on_ranks(ranks, call):
    """On a GPU one thread queues every rank's kernels, each on its own stream. `call` must not allocate."""
    if ranks[0].group.device.type == "cpu":
        return in_threads(call, range(len(ranks)))
    streams = [torch.cuda.Stream() for _ in ranks]
    torch.cuda.synchronize()
    for rank, stream in enumerate(streams):
        with torch.cuda.stream(stream):
            call(rank)
    torch.cuda.synchronize()
    return [one.check() for one in ranks]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("tokens", "form"), [(0, "one_shot"), (3, "one_shot"), (11, "two_shot")])
def test_sums_in_place_and_fused_with_experts_and_a_norm(tokens, form, device):
    ranks = all_reduces(3, device)
    assert ranks[0].form_for(tokens) == form
    x = random_rows(3, tokens, device=device)
    buffers = [one.buffer()[:tokens].copy_(rows) for one, rows in zip(ranks, x, strict=True)]
    on_ranks(ranks, lambda rank: ranks[rank].sum(buffers[rank], out=buffers[rank]))
    assert all(torch.equal(buffer, sum(x.float()).bfloat16()) for buffer in buffers)

    results = random_rows(3, 2 * tokens, device=device)
    weights = torch.tensor([0.5, 2], device=device).repeat(tokens, 1)
    gains = torch.linspace(0.5, 2, HIDDEN, device=device)
    residuals, outs = x[:1].repeat(3, 1, 1), torch.empty_like(x)
    fp8 = [
        (
            torch.empty(tokens, HIDDEN, dtype=torch.float8_e4m3fn, device=device),
            torch.empty(tokens, 2, device=device),
        )
        for _ in ranks
    ]
    on_ranks(
        ranks,
        lambda rank: ranks[rank].sum_add_norm(
            results[rank], residuals[rank], gains, 1e-6, weights=weights, out=outs[rank], fp8_out=fp8[rank]
        ),
    )
    updated = x[0] + (results.float().unflatten(1, (tokens, 2)) * weights[..., None]).sum((0, 2))
    normed = torch.nn.functional.rms_norm(updated, (HIDDEN,), gains, 1e-6)
    for residual, out, (codes, scales) in zip(residuals, outs, fp8, strict=True):
        torch.testing.assert_close(residual.float(), updated, atol=0.1, rtol=0.01)
        torch.testing.assert_close(out.float(), normed, atol=0.03, rtol=0.01)
        restored = codes.float() * scales.repeat_interleave(128, 1)[:, :HIDDEN]
        torch.testing.assert_close(restored, out.float(), atol=0.01, rtol=0.07)


def test_processes_sum_through_shared_memory():
    assert in_processes(2, ep_scenarios.sum_of_ranks, "cpu") == [[3.0, 3.0]] * 2


@pytest.mark.gpu
def test_processes_sum_through_gpu_memory():
    assert in_processes(2, ep_scenarios.sum_of_ranks, "cuda") == [[3.0, 3.0]] * 2


def test_a_late_rank_is_named():
    first, _ = all_reduces(2, timeout=0.1, startup_timeout=0.1)
    with pytest.raises(ep.RankFailure, match="all-reduce: rank 1 sent no rows") as raised:
        first.sum(random_rows(1))
    assert raised.value.ranks == [1]
    assert first.waited() >= 0.1


def test_bad_tensors_are_named_and_change_nothing():
    with all_reduces(1)[0] as alone:
        x = random_rows(2)
        for arguments, message in [
            ({"x": x.float()}, "x must be .2, 200. of torch.bfloat16"),
            ({"x": random_rows(13)}, "tokens must be 0 to 12, but is 13"),
            ({"x": x, "weights": torch.ones(2, 2)}, "x must be .4, 200."),
            ({"x": x, "out": x.T.contiguous().T}, "out must be contiguous"),
            ({"x": alone.buffer()[1:3]}, "must start where the all-reduce's buffer does"),
        ]:
            with pytest.raises(InvalidInput, match=message):
                alone.sum(**arguments)
        assert torch.equal(alone.sum(x), x)
    with pytest.raises(RuntimeError, match="the all-reduce is closed"):
        alone.sum(x)
