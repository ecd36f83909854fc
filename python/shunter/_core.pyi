"""The C++ engine. include/shunter/engine.h documents every name."""

from collections.abc import Callable, Sequence
from enum import Enum
from pathlib import Path
from typing import Any, Literal, NoReturn

class Error(RuntimeError): ...
class InvalidInput(Error): ...
class Overloaded(Error): ...

def quick_exit(status: int) -> NoReturn:
    """Ends the process as `os._exit` does, but first removes its files from /dev/shm."""

class Role(Enum):
    both = 0
    prefill = 1
    decode = 2

class EngineOptions:
    model: str
    device: str
    dtype: str
    kv_cache_dtype: str
    load_format: str
    quantization: str
    hf_overrides: str
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_waiting_requests: int
    max_waiting_tokens: int
    scheduling_policy: str
    gpu_memory_utilization: float
    kv_cache_memory_bytes: int
    kv_offloading_size: float | None
    enable_prefix_caching: bool
    enforce_eager: bool
    cpu_threads: int
    step_timeout_seconds: float
    max_prompt_logits: int
    num_speculative_tokens: int
    draft_model: str
    prompt_lookup_min: int
    prompt_lookup_max: int
    enable_adaptive_verification: bool | None
    synthetic_acceptance_rate: float | None
    tensor_parallel_size: int
    data_parallel_size: int
    ranks_per_node: int
    transport: str
    nics: list[str]
    distributed_timeout_seconds: float
    startup_timeout_seconds: float
    enable_multicast: bool
    stage_gpu_memory: bool
    enable_dmabuf: bool
    verbs_gid_index: int | None
    verbs_traffic_class: int | None
    verbs_service_level: int | None
    verbs_pkey_index: int | None
    verbs_timeout: int | None
    enable_dbo: bool | None
    dbo_decode_token_threshold: int
    overlap_shared_experts: bool
    link_delay_seconds: float
    role: Role
    prefill_timeout_seconds: float
    enable_peer_memory_handoff: bool
    nnodes: int
    node_rank: int
    master_addr: str
    master_port: int
    cluster_secret: str

class ThinkingBudget:
    def __init__(self, tokens: int, end_token: int, start_token: int | None = None) -> None: ...

class SamplingParams:
    max_tokens: int | None
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    logit_bias: dict[int, float]
    seed: int | None
    top_logprobs: int
    stop_token_ids: list[int]
    min_tokens: int
    ignored_eos_ids: list[int]
    allowed_token_ids: list[int]
    bad_words: list[list[int]]
    thinking_budget: ThinkingBudget | None

class Prompt:
    """Token ids at 4 bytes each. Requests that are given the same Prompt share one copy of them."""

    def __init__(self, tokens: Sequence[int]) -> None: ...
    def __len__(self) -> int: ...
    def tolist(self) -> list[int]: ...
    def extremes(self) -> tuple[int, int]:
        """The smallest id and the largest, or zeros if there are none."""

class Request:
    sampling: SamplingParams  # This is the request's own copy, so a change to its fields stays.
    prompt_logprobs: bool
    priority: int
    output_tokens: list[int]
    mask: bytes
    max_local_prefill_tokens: int
    def page_hashes(self) -> list[int]:
        """A hash of the salt and the prompt up to the end of each whole page."""
    def __init__(
        self,
        prompt: Prompt | Sequence[int],
        sampling: SamplingParams,
        prompt_logits: bool = False,
        prompt_logprobs: bool = False,
        mask: bytes = b"",
        cache_salt: bytes = b"",
        priority: int = 0,
        output_tokens: Sequence[int] = (),
    ) -> None: ...

class Output:
    request: int
    token: int
    logprob: float
    top_logprobs: list[tuple[int, float]]
    finish: Literal["stop", "length", "error"] | None
    error: str  # Why the request failed. Such an output has no token.
    no_token_left: bool  # It failed because its own settings rule out every token.
    cached_tokens: int
    draft: tuple[int, float] | None
    in_prompt: bool
    rank: int
    queued_seconds: float
    logits: bytes  # The values are float32.
    next_drafts: list[int] | None

class AcceptedOrder:
    request: int
    tokens: int

class LayerTransfer:
    layer: int
    bytes: int
    computed: float
    landed: float

class HandoffTimeline:
    layers: list[LayerTransfer]
    prefilled: float
    confirmed: float

class HandoffEvent:
    kind: Literal["ordered", "sent", "failed"]
    request: int
    cause: str
    worth_retrying: bool
    order: bytes
    tokens: int
    prefixes: list[int]
    bytes_sent: int
    timeline: HandoffTimeline

class EngineInfo:
    device: str
    device_name: str
    dtype: str
    kv_cache_dtype: str
    num_speculative_tokens: int
    dbo_decode_token_threshold: int
    vocab_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    page_tokens: int
    weight_bytes: int
    kv_cache_tokens: int
    kv_offloading_bytes: int
    kv_offloading_tokens: int
    tensor_parallel_size: int
    data_parallel_size: int
    ranks_per_device: int
    ranks_per_node: int
    peer_memory: str
    transport: str
    role: Role
    handoff_settings: list[str]

class OffloadStats:
    used_bytes: int
    pinned_bytes: int
    queried_tokens: int
    restored_tokens: int
    stored_bytes: int
    loaded_bytes: int
    evicted_bytes: int
    allocation_failures: int

class EngineStats:
    running: int
    waiting: int
    pages_in_use: int
    pages_total: int
    steps: int
    prompt_tokens: int
    cached_prompt_tokens: int
    generation_tokens: int
    preemptions: int
    experts_touched: int
    drafts: int
    accepted_by_position: list[int]
    requests_by_replica: list[int]
    offload: OffloadStats

class EngineLoad:
    expert_tokens: list[list[int]]
    peer_wait_seconds: list[float]

class CacheChanges:
    version: int
    bucket_count: int
    pages: int
    needs_snapshots: bool
    has_more: bool
    buckets: dict[int, bytes]  # Each fingerprint takes 4 bytes, the lowest first.

class Engine:
    def __init__(
        self, options: EngineOptions, on_progress: Callable[[int, int], None] | None = None
    ) -> None: ...
    @staticmethod
    def connect(commands: int, outputs: int, handoffs: int) -> Engine:
        """The engine of another process. This takes over the descriptors from `EngineServer.connect`."""
    def submit(self, requests: Sequence[Request]) -> list[int]: ...
    def cancel(self, request: int) -> None: ...
    def pause(self, request: int) -> None: ...
    def unpause(self, request: int) -> None: ...
    def ready_descriptor(self) -> int: ...
    def guide(self, request: int, masks: bytes) -> None: ...
    def poll(self, timeout: float) -> list[Output]: ...
    def poll_handoffs(self, timeout: float) -> list[HandoffEvent]: ...
    def fill(self, order: bytes) -> AcceptedOrder: ...
    def reorder(self, request: int) -> None: ...
    def reset_prefix_cache(self, keeps_host_tier: bool = False) -> bool: ...
    def cache_changes(self, since: int) -> CacheChanges: ...
    def close(self) -> None: ...
    def wait_until_closed(self, timeout: float) -> bool: ...
    def load(self) -> EngineLoad: ...
    def info(self) -> EngineInfo: ...
    def stats(self) -> EngineStats: ...

class EngineServer:
    """Serves an engine to other processes, on threads that take no GIL. Nothing else may poll the engine."""

    def __init__(self, engine: Engine) -> None: ...
    def connect(self) -> list[int]:
        """The descriptors of a new link. Closing them cancels the requests that came through it."""

def cuda_obstacle() -> str: ...
def usable_cores() -> int: ...
def choose_device(device: str) -> str: ...
def reason_for_cpu() -> str: ...

# For shunter.model_info, which documents the description.

class ModelPlan:
    """One rank's part of a model, built from its config alone and without memory."""

    def __init__(
        self,
        folder: Path,
        quantization: str | None,
        fp8_cache: bool,
        drafts: int,
        has_ngram_drafts: bool = False,
    ) -> None: ...
    def fits(self, tensor_parallel_size: int, data_parallel_size: int) -> bool: ...
    def shard(self, tensor_parallel_size: int, data_parallel_size: int) -> ModelPlan: ...
    def require_gpu_support(self) -> None: ...
    def describe(self) -> dict[str, Any]: ...
    def scratch_bytes(self, tokens: int, sequences: int) -> int: ...

# For `shunter quantize` and `shunter eval`. Rows are dense bytes, and types have safetensors' names.
# src/base/quantize.h documents the rest.

def check_files(folder: Path) -> None:
    """Raises InvalidInput unless the folder's safetensors files are whole."""

def check_model(folder: Path) -> None:
    """Raises InvalidInput if the config or the files' headers show that the engine cannot load the model."""

def is_projection(name: str) -> bool: ...
def sharing_global_scale(name: str) -> list[str]: ...
def global_scale_for(peak: float) -> float: ...
def peak_of(weights: bytes, dtype: str, columns: int, name: str, first_row: int) -> float: ...
def quantize_rows(
    weights: bytes,
    dtype: str,
    columns: int,
    name: str,
    first_row: int,
    format: str,
    global_scale: float = 1,
    seed: int | None = None,
) -> tuple[bytes, bytes, float, float]:
    """Returns the values, the scales, and the sums of the squares of the errors and of the weights."""

def decode_rows(
    values: bytes,
    scales: bytes,
    scale_dtype: str,
    columns: int,
    format: str,
    global_scale: float = 1,
    dtype: str = "F32",
    per_row: bool = False,
) -> bytes: ...
def compare_logits(reference: bytes, candidate: bytes, token: int) -> tuple[float, float, float, bool]:
    """Returns both log-probabilities of `token`, KL(reference, candidate), and whether the argmaxes agree."""

# The benchmarks of single ops, which src/bench/cases.h documents.

class Measurement:
    seconds: float
    error: float
    bytes: int
    flops: float
    path: str

class RanksMeasurement(Measurement):
    gpus: list[int]

class Bandwidth:
    device_name: str
    bytes_per_second: float

def measure_bandwidth(device: str) -> Bandwidth: ...
def measure_gemm(device: str, rows: int, inputs: int, outputs: int, format: str) -> Measurement: ...
def measure_experts(
    device: str,
    experts: int,
    tokens_each: int,
    hidden: int,
    inner: int,
    format: str,
    extra_rows: Sequence[int] = (),
) -> Measurement: ...
def measure_attention(
    device: str,
    sequences: int,
    context: int,
    new_tokens: int,
    heads: int,
    kv_heads: int,
    head_dim: int,
    rotated: int,
    backend: str,
) -> Measurement: ...
def measure_sparse_attention(
    device: str,
    sequences: int,
    rows: int,
    new_tokens: int,
    heads: int,
    chosen: int,
    window: int,
    fp8: bool,
    portable: bool,
) -> Measurement: ...
def measure_all_reduce(device: str, ranks: int, tokens: int, hidden: int, norm: bool) -> RanksMeasurement: ...

# The benchmark of the engine loop, which src/bench/planner.h documents.

class PlannerCase:
    def __init__(
        self,
        dp_ranks: int,
        requests_each: int,
        arrivals: int,
        system_tokens: int,
        guided_share: float,
        vocabulary: int,
        steps: int,
    ) -> None: ...

class PlannerFigures:
    loop_seconds: float
    link_seconds: float
    tokens: float
    masks: float
    cached_share: float

def measure_planner(shape: PlannerCase) -> PlannerFigures: ...

# The benchmarks of dispatch and combine, which src/bench/exchange/cases.h documents.

class ExchangeCase:
    def __init__(
        self,
        ranks: int,
        ranks_per_node: int,
        transport: str,
        tokens: int,
        hidden: int,
        experts: int,
        top_k: int,
        prefill: bool,
    ) -> None: ...

class Traffic:
    writes: float
    bytes: float
    wire_buffer_bytes: int
    error: float

def measure_exchange(device: str, shape: ExchangeCase) -> RanksMeasurement: ...
def measure_halves(device: str, shape: ExchangeCase) -> list[float]: ...
def measure_proxy(shape: ExchangeCase) -> float: ...
def count_traffic(shape: ExchangeCase) -> Traffic: ...

# The timing model, which src/bench/exchange/simulation.h and the headers that it includes document.

class Post:
    sender: int
    receiver: int
    nic: int
    nbytes: int
    has_immediate: bool
    def __init__(
        self, sender: int, receiver: int, nic: int, nbytes: int, has_immediate: bool = True
    ) -> None: ...

def record_posts(shape: ExchangeCase, nics: int) -> list[list[Post]]: ...
def simulate_posts(fabric: str, nics: int, posts: Sequence[Post]) -> float: ...
def simulate_even_posts(fabric: str, nics: int, links: int, nbytes: int) -> float: ...

# The benchmarks of transfers, which src/bench/transfer/cases.h documents.

class TransferTimes:
    engine: float
    peer: float | None
    peer_without_delivery: float | None

def measure_writes(provider: str, nbytes: int, pages: int, depth: int) -> TransferTimes: ...
def measure_scatter(provider: str, peers: int, nbytes: int) -> TransferTimes: ...

# For `shunter doctor`. src/bench/probes.h documents them.

class GpuFacts:
    name: str
    nbytes: int
    sms: int

class SumPath:
    peer_memory: str
    multicast: bool

class WritePath:
    provider: str
    nics: list[str]
    staged: bool

def gpu_count() -> int: ...
def probe_gpu(gpu: int) -> GpuFacts: ...
def probe_gdrcopy(gpu: int) -> None: ...
def probe_sum(gpus: Sequence[int], multicast: bool, as_hosts: bool) -> SumPath: ...
def probe_write(options: EngineOptions, gpu: int | None) -> WritePath: ...

class ClusterNode:
    """src/bench/cluster documents it. A list of dicts has one for each rank of this node."""

    def __init__(self, options: EngineOptions, task: str) -> None: ...
    def gather(self, mine: str) -> list[str]: ...
    def close(self) -> None: ...
    def find_devices(self) -> list[dict[str, Any]]: ...
    def find_nics(self) -> list[dict[str, Any]]: ...
    def form_group(self) -> list[dict[str, Any]]: ...
    def check_nic_links(self, provider: str, nics: Sequence[str], rail: int) -> list[dict[str, Any]]:
        """`nics` names one NIC for each rank of all nodes."""
    def check_peer_links(self) -> list[dict[str, Any]]: ...
    def time_exchange(
        self, tokens: int, hidden: int, experts: int, top_k: int, prefill: bool
    ) -> list[dict[str, Any]]: ...
    def time_all_reduce(self, ranks: int, tokens: int, hidden: int, norm: bool) -> list[dict[str, Any]]: ...
    def time_handoff(self) -> list[dict[str, Any]]: ...
    def time_peer_handoff(self) -> list[dict[str, Any]]: ...

def queue_log() -> None: ...
def wait_for_log() -> None: ...
def take_log() -> list[tuple[bool, bytes]]:
    """Each line of the C++ log, and whether it is a warning."""
