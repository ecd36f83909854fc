"""Everything that a plan depends on."""

from dataclasses import dataclass, field

from shunter._core import InvalidInput
from shunter.generation.options import EngineOptions
from shunter.generation.sampling import check_range
from shunter.generation.speculation import SpeculativeConfig
from shunter.model_info.formats import Format
from shunter.model_info.settings import Features
from shunter.plan.cost.hardware import Cluster
from shunter.plan.search.model import Model
from shunter.plan.search.traffic import Goals, Traffic

KV_CACHE_DTYPES = ("auto", "fp8", "fp8_e4m3")
QUANTIZATIONS = [form for form in Format if form is not Format.BF16]


@dataclass(frozen=True)
class Settings:
    """The options of `shunter serve` that the user chooses, and that the planner passes on."""

    quantization: str | None = None
    kv_cache_dtype: str = EngineOptions.kv_cache_dtype
    gpu_memory_utilization: float = EngineOptions.gpu_memory_utilization
    speculation: SpeculativeConfig | None = None
    acceptance_rate: float = 0.8

    def __post_init__(self) -> None:
        if self.quantization == "":
            raise InvalidInput("--quantization is empty; to keep the weights as they are stored, omit it")
        if self.quantization is not None and self.quantization not in QUANTIZATIONS:
            known = ", ".join(QUANTIZATIONS)
            raise InvalidInput(f'--quantization is "{self.quantization}", but must be one of {known}')
        if self.kv_cache_dtype not in KV_CACHE_DTYPES:
            known = ", ".join(KV_CACHE_DTYPES)
            raise InvalidInput(f"--kv-cache-dtype is {self.kv_cache_dtype!r}, but must be one of {known}")
        check_range("--gpu-memory-utilization", self.gpu_memory_utilization, 0.01, 1)
        check_range("--acceptance-rate", self.acceptance_rate, 0, 1)
        if self.speculation and self.speculation.synthetic_acceptance_rate is not None:
            raise InvalidInput("synthetic_acceptance_rate spoils a server's output: give --acceptance-rate")

    @property
    def drafts(self) -> int:
        return self.speculation.num_speculative_tokens if self.speculation else 0

    @property
    def features(self) -> Features:
        least, most = self.speculation.ngram_sizes if self.speculation else (0, 0)
        return Features(self.kv_cache_dtype, self.drafts, prompt_lookup_min=least, prompt_lookup_max=most)

    @property
    def tokens_per_step(self) -> float:
        return sum(self.acceptance_rate**accepted for accepted in range(self.drafts + 1))


@dataclass(frozen=True)
class Scenario:
    model: Model  # It must have been read with the features and the quantization of `settings`.
    cluster: Cluster
    traffic: Traffic
    goals: Goals = field(default_factory=Goals)
    settings: Settings = field(default_factory=Settings)

    def __post_init__(self) -> None:
        if self.traffic.longest > self.model.info.max_positions:
            raise InvalidInput(
                f"--traffic has requests of {self.traffic.longest:,} tokens, "
                f"but config.json allows at most {self.model.info.max_positions:,}"
            )
        speculation = self.settings.speculation
        uses_own_layer = speculation and speculation.method == "mtp" and speculation.model is None
        if uses_own_layer and not self.model.info.has_own_draft_layer:
            raise InvalidInput(
                f'{self.model.name} has no MTP layer: name one as "model" in --speculative-config'
            )

    @property
    def title(self) -> str:
        cluster = self.cluster
        gpus = f"{cluster.gpus} x {cluster.gpu.name.upper()}"
        return f"Prediction for {self.model.name} in {self.weights}, on {gpus} with {cluster.fabric}"

    @property
    def weights(self) -> Format:
        return self.model.info.format

    @property
    def allowed_bytes(self) -> float:
        return self.settings.gpu_memory_utilization * self.cluster.gpu.memory_bytes
