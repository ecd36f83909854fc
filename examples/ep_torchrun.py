"""One mixture-of-experts layer, with its experts split over the ranks, on GPUs or on the CPU.

torchrun --standalone --nproc-per-node 4 examples/ep_torchrun.py --timeline trace.json
"""

import argparse
import os

import torch
import torch.distributed as dist

from shunter import ep

HIDDEN, EXPERTS, TOP_K, MAX_TOKENS = 256, 16, 4, 32


def run_layer(exchange: ep.Exchange, matrices: torch.Tensor, tokens: torch.Tensor) -> float:
    """Returns the largest difference from a layer that has all the experts at hand."""
    weights, experts = torch.rand(len(tokens), EXPERTS, device=tokens.device).softmax(1).topk(TOP_K)

    exchange.dispatch_send(tokens, experts, weights)
    shared = tokens.relu()  # A shared expert would run here, while the tokens travel.
    rows = exchange.dispatch_receive()

    # A grouped GEMM would read the counts and starts on the device.
    first_expert = exchange.group.rank * exchange.local_experts
    for local, (start, count) in enumerate(zip(rows.starts.tolist(), rows.counts.tolist(), strict=True)):
        if count:
            span = slice(start, start + count)
            torch.mm(rows.values[span], matrices[first_expert + local], out=exchange.results[span])
    output = exchange.combine(exchange.results, add=shared)

    expected = torch.einsum("th,tkhc,tk->tc", tokens.float(), matrices[experts].float(), weights) + shared
    return (output - expected).abs().max().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="by default, GPUs if there are any")
    parser.add_argument("--init-method", default="env://", help="as for init_process_group")
    parser.add_argument("--timeline", help="where to write a trace for Perfetto")
    arguments = parser.parse_args()

    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("gloo", arguments.init_method, rank=rank, world_size=ranks)
    group = ep.Group.from_process_group(device=device)

    torch.manual_seed(0)  # Every rank draws the same experts, and then its own tokens.
    matrices = (torch.randn(EXPERTS, HIDDEN, HIDDEN) / HIDDEN**0.5).to(device, torch.bfloat16)
    torch.manual_seed(1 + rank)
    tokens = torch.randn(1 + 7 * rank % MAX_TOKENS, HIDDEN).to(device, torch.bfloat16)

    sizes = {"hidden": HIDDEN, "experts": EXPERTS, "top_k": TOP_K, "max_tokens": MAX_TOKENS}
    with ep.Exchange(group, **sizes, timeline_steps=1) as exchange:
        error = run_layer(exchange, matrices, tokens)
        print(
            f"rank {rank}: {len(tokens)} tokens over {group.peer_memory}, largest error {error:.4f}\n", end=""
        )
        if arguments.timeline:
            exchange.save_timeline(arguments.timeline)
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
