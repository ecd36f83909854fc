"""Whole steps in transformers, with random weights in BF16."""

import gc
import sys
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoConfig, AutoModelForCausalLM, __version__

from shunter.bench.peers.timing import median_us
from shunter.bench.report import Peer
from shunter.bench.workloads import Decode, Workload
from shunter.model_info.configs import unquantized
from shunter.model_info.facts import Config

NAME = "transformers in BF16"
REPEATS = 5


def time_peers(config: Config, workloads: Sequence[Workload], device: str) -> dict[Workload, Peer]:
    """Workloads that do not fit the device get no peer. It leaves the device's memory free."""
    text = AutoConfig.for_model(**unquantized(config)).get_text_config()
    # cuDNN would plan anew for each step's length, which takes longer than the step.
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    peers = {}
    too_large = suppress(torch.OutOfMemoryError)
    with too_large, torch.device(device), torch.inference_mode(), sdpa_kernel(backends):
        model = AutoModelForCausalLM.from_config(text, dtype=torch.bfloat16)
        for work in workloads:
            with too_large:
                peers[work] = Peer(NAME, _time(model, work, text.vocab_size), f"transformers {__version__}")
        del model
    if missing := len(set(workloads)) - len(peers):
        print(f"shunter: {NAME} runs out of memory in {missing} of the cases", file=sys.stderr)
    gc.collect()
    torch.cuda.empty_cache()
    return peers


def _time(model: torch.nn.Module, work: Workload, vocab_size: int) -> float:
    def step(rows: int, tokens: int, cache: object = None) -> object:
        out = model(torch.randint(vocab_size, [rows, tokens]), past_key_values=cache, logits_to_keep=1)
        out.logits.argmax(-1).tolist()  # Waits for the device.
        return out.past_key_values

    if not isinstance(work, Decode):
        return median_us(lambda: step(1, work.tokens), REPEATS)
    cache = step(work.batch, work.context)
    return median_us(lambda: step(work.batch, 1, cache), REPEATS)
