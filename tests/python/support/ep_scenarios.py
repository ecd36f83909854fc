"""What each process of a gloo group runs."""

import os
import signal

import torch
import torch.distributed as dist

from deep_ep_callers import EXPERTS, HIDDEN, MAX_TOKENS, TOP_K, LowLatencyStep, NormalStep
from ep_ranks import WAIT_SECONDS
from ep_reference import assert_combined, check_rows_and_run_experts, checked_step, draw_batches
from shunter import ep
from shunter.compat import deep_ep

SIZES = {"hidden": HIDDEN, "experts": EXPERTS, "top_k": TOP_K, "max_tokens": MAX_TOKENS}


def uneven_batches(seed, ranks, most=MAX_TOKENS):
    """One rank has `most` tokens, and the next has none."""
    counts = [[most, 0, most // 2, 1][(rank + seed) % 4] for rank in range(ranks)]
    return draw_batches(seed, counts, HIDDEN, EXPERTS, TOP_K, repeats=False)


def both_modes(device, options, timeline=None):
    with torch.inference_mode():
        group = ep.Group.from_process_group(device=device, startup_timeout=WAIT_SECONDS, **options)
    for mode, payload in [("decode", "fp8"), ("prefill", "plain")]:
        settings = {"mode": mode, "payload": payload, "chunk_tokens": 3, "timeline_steps": 2}
        with ep.Exchange(group, **SIZES, **settings, timeout=WAIT_SECONDS) as exchange:
            for seed in range(4):
                checked_step(exchange, uneven_batches(seed, group.ranks), mode)
            if timeline and mode == "decode":
                exchange.save_timeline(timeline)
            dist.barrier()
    return group.peer_memory, group.transport, group.ranks_per_node, sum(group.statistics().bytes) > 0


def one_buffer_in_both_modes(device, environment):
    """As an engine that prefills and decodes in turn. Returns the counts for each node."""
    os.environ |= environment
    ranks = dist.get_world_size()
    hint = deep_ep.Buffer.get_low_latency_rdma_size_hint(MAX_TOKENS, HIDDEN, ranks, EXPERTS)
    buffer = deep_ep.Buffer(
        dist.group.WORLD,
        2**20,
        hint,
        low_latency_mode=True,
        num_qps_per_rank=EXPERTS // ranks,
        allow_mnnvl=True,
    )
    with torch.inference_mode():
        for seed, most in enumerate([20, 300]):  # The second outgrows the first exchange.
            prefill = uneven_batches(seed, ranks, most)
            NormalStep(buffer, prefill, device, "float32", async_finish=True, expert_alignment=128).run()
            buffer.clean_low_latency_buffer(MAX_TOKENS, HIDDEN, EXPERTS)
            LowLatencyStep(buffer, uneven_batches(seed, ranks), device, hooks=seed == 0).run()
    for_nodes = buffer.get_dispatch_layout(
        torch.tensor([[0, 1, -1], [0, 2, EXPERTS - 1]], device=device), EXPERTS
    )[1]
    dist.barrier()
    buffer.destroy()
    return None if for_nodes is None else for_nodes.tolist()


def subgroups():
    """Ranks 0 and 2 form one group, and 1 and 3 another."""
    halves = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    half = dist.get_rank() % 2
    group = ep.Group.from_process_group(halves[half], device="cpu")
    with ep.Exchange(group, **SIZES) as exchange:
        checked_step(exchange, uneven_batches(2 * half, 2))
        dist.barrier()
    return group.rank, group.ranks


def lose_a_rank(victim):
    """Returns the failure that the others saw."""
    group = ep.Group.from_process_group(device="cpu", startup_timeout=WAIT_SECONDS)
    exchange = ep.Exchange(group, **SIZES, timeout=2)
    batches = draw_batches(0, [MAX_TOKENS] * group.ranks, HIDDEN, EXPERTS, TOP_K)
    checked_step(exchange, batches)

    rows = exchange.dispatch(*batches[group.rank].on("cpu"))
    if group.rank == victim:
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        exchange.combine(rows.values)
    except ep.RankFailure as failure:
        seen = failure.ranks, str(failure)

    exchange.mask(seen[0])
    batches[victim] = batches[victim].first(0)
    rows = exchange.dispatch(*batches[group.rank].on("cpu"))
    output = exchange.combine(check_rows_and_run_experts(group.rank, rows, batches))
    lost = range(victim * exchange.local_experts, (victim + 1) * exchange.local_experts)
    assert_combined(output, batches[group.rank].combined(lost))
    assert exchange.masked == [victim]
    return seen


def share_a_gpu():
    return both_modes("cuda", {}), one_buffer_in_both_modes("cuda", {})


def sum_of_ranks(device):
    """In one shot and in two."""
    group = ep.Group.from_process_group(device=device)
    with ep.AllReduce(group, hidden=8, max_tokens=5, one_shot_tokens=1) as all_reduce:
        x = torch.full((5, 8), group.rank + 1, dtype=torch.bfloat16, device=device)
        return [all_reduce.sum(x[:tokens]).mean().item() for tokens in (1, 5)]
