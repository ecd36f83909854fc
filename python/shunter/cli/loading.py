"""Loads a model for a command and logs what it got, or ends the process once its engine has failed."""

import logging
import time
from typing import NoReturn

from shunter._core import EngineInfo, Error, Role, quick_exit
from shunter.cli.report import report
from shunter.generation.chat import ChatOptions
from shunter.generation.launch import Launch
from shunter.generation.model import Model
from shunter.generation.options import EngineOptions
from shunter.observability import process

log = logging.getLogger(__name__)


def abandon(error: Error) -> NoReturn:
    report(error)
    process.stop()
    quick_exit(1)  # Freeing the memory of a GPU that has hung would hang too.


def load_model(name: str, options: EngineOptions, launch: Launch, chat: ChatOptions) -> Model:
    start = time.monotonic()
    if launch.nnodes > 1:
        place = f"{launch.master_addr} port {launch.master_port}"
        log.info(f"Node {launch.node_rank} of {launch.nnodes}, meeting the others at {place}")
    model = Model(name, options, launch, chat)
    info = model.info
    if info.peer_memory:
        log.info(_layout(info))
    each = " a rank" if info.peer_memory else ""
    log.info(
        f"Loaded {info.weight_bytes / 2**30:.2f} GiB of weights{each} on {info.device_name} "
        f"in {time.monotonic() - start:.1f} s; {info.dtype}, context of {info.max_model_len:,} tokens, "
        f"KV cache of {info.kv_cache_tokens:,} in {info.kv_cache_dtype}"
    )
    if info.kv_offloading_bytes:
        log.info(
            f"Host tier of up to {info.kv_offloading_bytes / 2**30:.2f} GiB, "
            f"for {info.kv_offloading_tokens:,} tokens that the KV cache evicts"
        )
    if info.num_speculative_tokens:
        log.info(f"Drafts for each sequence and step: {info.num_speculative_tokens}")
    if info.role != Role.both:
        log.info(f"Role: {info.role.name}, for peers with {', '.join(info.handoff_settings)}")
    if model.chat.call_format:
        log.info(f"Tool calls are read as {model.chat.call_format}")
    if model.tokenizer is None:
        log.warning("There is no tokenizer.json: prompts must be token ids, and answers have no text")
    return model


def _layout(info: EngineInfo) -> str:
    parts = [f"Ranks: {info.tensor_parallel_size} tensor-parallel x {info.data_parallel_size} data-parallel"]
    if info.ranks_per_node > 1:
        parts.append(f"{info.ranks_per_node} at a time share memory through {info.peer_memory}")
    if info.transport:
        parts.append(f"the others are reached over {info.transport}")
    if info.dbo_decode_token_threshold:
        parts.append(f"two micro-batches from {info.dbo_decode_token_threshold} tokens a DP rank")
    if info.device == "cuda" and info.ranks_per_device > 1:
        parts.append(f"there are too few GPUs, so {info.ranks_per_device} ranks share each")
    return "; ".join(parts)
