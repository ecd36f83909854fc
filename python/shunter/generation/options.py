"""The engine's options, declared once: each is a flag of the commands and a keyword argument of `LLM`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shunter import _core
from shunter.checkpoint.generation_config import GenerationConfig, read_generation_config
from shunter.checkpoint.locate import locate, locate_draft
from shunter.checkpoint.overrides import parse_object, replaced_keys
from shunter.generation.launch import Launch
from shunter.generation.speculation import EXAMPLE, parse_speculative_config

_DEFAULTS = _core.EngineOptions()


def _option(default: object, description: str, short_flag: str = "", flag_type: object = None) -> Any:
    """`flag_type` is for a field that takes more from Python than a command line can give."""
    metadata = {"help": description, "short_flag": short_flag, "flag_type": flag_type}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """None leaves the choice to the engine."""

    device: str = _option(_DEFAULTS.device, "cpu, cuda, or auto: a supported GPU if there is one.")
    dtype: str = _option(_DEFAULTS.dtype, "The activations' type: bfloat16 (auto), or float32 on the CPU.")
    kv_cache_dtype: str = _option(
        _DEFAULTS.kv_cache_dtype, "auto is that of activations; fp8 holds up to twice the tokens of bfloat16."
    )
    load_format: str = _option(_DEFAULTS.load_format, "auto reads safetensors; dummy makes random weights.")
    quantization: str | None = _option(
        None,
        "Quantise projections on load: fp8, mxfp8, mxfp4, nvfp4 or int4. By default they stay as stored.",
    )
    generation_config: str = _option(
        "auto", "auto takes sampling defaults from generation_config.json; vllm takes only its end tokens."
    )
    seed: int | None = _option(
        None, "Requests without a seed draw theirs from this one, in turn. By default theirs are random."
    )
    override_generation_config: str | Mapping[str, Any] | None = _option(
        None,
        'Sampling defaults that go before the checkpoint\'s, as in {"temperature": 0.6}.',
        flag_type=str | None,
    )
    hf_overrides: str | Mapping[str, Any] | None = _option(
        None, "A JSON object whose keys replace those of config.json.", flag_type=str | None
    )
    revision: str | None = _option(None, "The branch, tag or commit of a model on the hub. By default main.")
    max_model_len: int | None = _option(
        None, "Tokens in prompt and output. By default the model's limit, or what the KV cache holds."
    )
    max_num_seqs: int | None = _option(None, "Sequences in one step. The default depends on the device.")
    max_num_batched_tokens: int | None = _option(
        None, "Tokens in one step; longer prompts go in chunks. The default depends on the device."
    )
    max_waiting_requests: int = _option(
        _DEFAULTS.max_waiting_requests, "Sequences that may wait in the queue."
    )
    max_waiting_tokens: int | None = _option(
        None, "Prompt tokens that may wait in the queue. By default 2^21 for each DP rank, and at least 2^24."
    )
    scheduling_policy: str = _option(
        _DEFAULTS.scheduling_policy,
        "priority serves the lowest priority first; fcfs ignores that field.",
    )
    gpu_memory_utilization: float = _option(
        _DEFAULTS.gpu_memory_utilization, "The share of the GPU's memory for weights and KV cache."
    )
    kv_cache_memory_bytes: int | None = _option(
        None, "The KV cache's size. By default what is left on a GPU, and at most 4 GiB on the CPU."
    )
    kv_offloading_size: float | None = _option(
        None,
        "GiB of host memory, over all nodes, that keep what the KV cache evicts; 0 turns that off."
        " By default, on a GPU, up to half of what is free.",
    )
    enable_prefix_caching: bool = _option(
        _DEFAULTS.enable_prefix_caching, "Reuse the KV of prompts that begin alike."
    )
    enforce_eager: bool = _option(_DEFAULTS.enforce_eager, "Launch kernels one by one, without CUDA graphs.")
    cpu_threads: int | None = _option(None, "Threads of each CPU rank. By default they share the cores.")
    step_timeout_seconds: float = _option(
        _DEFAULTS.step_timeout_seconds, "A GPU step that takes longer fails the engine."
    )
    speculative_config: str | Mapping[str, Any] | None = _option(
        None,
        f'Draft tokens ahead, as in {EXAMPLE}. "model" names a separate MTP layer, and the method "ngram" '
        "needs none.",
        flag_type=str | None,
    )
    tensor_parallel_size: int = _option(
        _DEFAULTS.tensor_parallel_size, "Ranks that hold the same requests and split the heads.", "-tp"
    )
    data_parallel_size: int = _option(
        _DEFAULTS.data_parallel_size,
        "DP ranks, each with its own requests. All ranks split the experts.",
        "-dp",
    )
    ranks_per_node: int | None = _option(
        None, "Ranks that map each other's memory. By default as many as can."
    )
    transport: str = _option(
        _DEFAULTS.transport, "Between all other ranks: auto, efa-direct, efa, verbs, tcp or shm."
    )
    nics: list[str] | None = _option(  # noqa: RUF009
        None, "A NIC that ranks may choose; may repeat. By default any, and for tcp only loopback."
    )
    verbs_gid_index: int | None = _option(None, "The port's address (GID). By default the most routable.")
    verbs_traffic_class: int | None = _option(None, "RoCE's traffic class: 4 x DSCP, plus ECN. By default 0.")
    verbs_service_level: int | None = _option(None, "The service level, from 0 to 15. By default 0.")
    verbs_pkey_index: int | None = _option(None, "The partition key's index. By default 0.")
    verbs_timeout: int | None = _option(None, "Packets are resent after 4.096 us x 2^this. By default 17.")
    stage_gpu_memory: bool = _option(
        _DEFAULTS.stage_gpu_memory, "Copy through host memory, slowly, for NICs that cannot reach the GPU."
    )
    enable_dmabuf: bool = _option(
        _DEFAULTS.enable_dmabuf, "Give NICs GPU memory as a DMA-BUF. Without it they need nvidia-peermem."
    )
    enable_multicast: bool = _option(
        _DEFAULTS.enable_multicast, "Let the NVLink switch do the all-reduce's sums, where there is one."
    )
    enable_peer_memory_handoff: bool = _option(
        _DEFAULTS.enable_peer_memory_handoff,
        "Write KV caches straight into a decoder that can be mapped.",
    )
    distributed_timeout_seconds: float = _option(
        _DEFAULTS.distributed_timeout_seconds, "A rank or a node that is silent for longer fails the engine."
    )
    startup_timeout_seconds: float = _option(
        _DEFAULTS.startup_timeout_seconds, "For each wait for other ranks and nodes while loading."
    )
    enable_dbo: bool | None = _option(
        None, "DP ranks decode in two micro-batches. By default, if some ranks need the transport."
    )
    dbo_decode_token_threshold: int = _option(
        _DEFAULTS.dbo_decode_token_threshold, "Steps stay whole while every DP rank has fewer tokens."
    )

    def __post_init__(self) -> None:
        if self.generation_config not in ("auto", "vllm"):
            raise _core.InvalidInput(
                f"generation_config is {self.generation_config!r}, but must be auto or vllm"
            )
        parse_object("hf_overrides", self.hf_overrides)
        parse_object("override_generation_config", self.override_generation_config)
        if self.speculative_config is not None:
            parse_speculative_config(self.speculative_config)  # A typo should not wait for a download.

    def for_engine(self, folder: Path, launch: Launch | None = None) -> _core.EngineOptions:
        options = _core.EngineOptions()
        options.model = str(folder)
        settings = vars(self) | vars(launch or Launch()) | self._speculation()
        del settings["speculative_config"], settings["generation_config"], settings["seed"]
        del settings["revision"], settings["override_generation_config"]
        replaced = replaced_keys(folder, parse_object("hf_overrides", self.hf_overrides))
        settings["hf_overrides"] = json.dumps(replaced) if replaced else None
        for name, value in settings.items():
            if value is not None:
                try:
                    setattr(options, name, value)
                except TypeError as error:
                    raise _core.InvalidInput(f"{name} cannot be {value!r}") from error
        return options

    @property
    def limits_output(self) -> bool:
        return "max_new_tokens" in parse_object("override_generation_config", self.override_generation_config)

    def locate(self, model: str) -> Path:
        """The checkpoint's folder. A model on the hub is downloaded, if it is not in the cache."""
        return locate(model, weights=self.load_format != "dummy", revision=self.revision)

    def read_generation_config(self, folder: Path) -> GenerationConfig:
        return read_generation_config(
            folder,
            sampling=self.generation_config == "auto",
            overrides=parse_object("override_generation_config", self.override_generation_config),
            hf_overrides=replaced_keys(folder, parse_object("hf_overrides", self.hf_overrides)),
        )

    def _speculation(self) -> dict[str, object]:
        if self.speculative_config is None:
            return {}
        config = parse_speculative_config(self.speculative_config)
        settings = config.engine_options()
        if config.model is not None and self.load_format != "dummy":
            settings["draft_model"] = str(locate_draft(config.model))
        return settings
