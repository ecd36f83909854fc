"""A whole conversion: the checks, the files and the report."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shunter import _core
from shunter.checkpoint.deepseek_templates import ENCODERS
from shunter.checkpoint.files import FileVersions, read_json
from shunter.checkpoint.locate import INDEX, locate
from shunter.quantize.formats import Format, quantization_config
from shunter.quantize.output import require_outside, require_space, require_unused, staged_output
from shunter.quantize.plan import Job, plain_modules, plan_jobs
from shunter.quantize.tensors import StoredTensor, TensorSpec, create_shard, list_tensors
from shunter.quantize.workers import LayerError, Workers

SHARD_BYTES = 5 * 10**9
ENTRY_BYTES = 512  # This exceeds what one tensor's entries take in a header and the index.
LARGEST_SMALL_FILE = 100 << 20
# These files hold or describe the source's weights, so they are not copied.
STALE = ("config.json", "hf_quant_config.json")
STALE_ENDINGS = (".safetensors", ".index.json", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack")
# Shunter does not read these, but other programs and the output's users do.
HUB_EXTRAS = (
    "LICENSE",
    "NOTICE",
    "README.md",
    "added_tokens.json",
    "chat_template.json",
    "merges.txt",
    "preprocessor_config.json",
    "tokenizer.model",
    "video_preprocessor_config.json",
    "vocab.json",
)


@dataclass(frozen=True)
class Report:
    format: Format
    seed: int | None  # This is the seed of stochastic rounding.
    source_bytes: int
    output_bytes: int
    layers: list[LayerError]


def convert(
    model: str,
    output: Path,
    target: Format,
    *,
    seed: int | None = None,
    shard_bytes: int = SHARD_BYTES,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Report:
    """Rounds stochastically if there is a `seed`. Progress is in bytes of the source."""
    require_unused(output)  # This comes first, so that a bad output does not wait for a download.
    source = locate(model, extras=HUB_EXTRAS)
    require_outside(output, source)
    versions = FileVersions(source)
    with versions.unchanged():
        _core.check_files(source)
        jobs = plan_jobs(list_tensors(source), target)
        # This follows the plan, whose error can name the tensor that has an unknown scheme.
        _core.check_model(source)
        config = _config(source, target, jobs)
    specs = [spec for job in jobs for spec in job.outputs]
    output_bytes = sum(spec.nbytes for spec in specs)
    encoders = (source / encoder.path for encoder in ENCODERS.values())
    small_files = [path for path in (*source.iterdir(), *encoders) if _is_small_file(path)]
    require_space(
        output, output_bytes + ENTRY_BYTES * len(specs) + sum(p.stat().st_size for p in small_files)
    )

    done, total = 0, sum(len(job.rows) * job.source.row_bytes for job in jobs)

    def advance(count: int) -> None:
        nonlocal done
        done += count
        on_progress(done, total)

    with staged_output(output, config) as work, versions.unchanged():
        for path in small_files:
            copy = work / path.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
        outputs = _create_shards(work, jobs, shard_bytes)
        layers = Workers(target, seed, outputs, advance).run(jobs)
        weight_map = {name: tensor.path.name for name, tensor in outputs.items()}
        index = {"metadata": {"total_size": output_bytes}, "weight_map": weight_map}
        (work / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
    return Report(target, seed, total, output_bytes, layers)


def _is_small_file(path: Path) -> bool:
    stale = path.name in STALE or path.name.endswith(STALE_ENDINGS)
    return not stale and path.is_file() and path.stat().st_size <= LARGEST_SMALL_FILE


def _config(source: Path, target: Format, jobs: list[Job]) -> str:
    config = read_json(source / "config.json", dict[str, Any])
    (config.get("text_config") or {}).pop("quantization_config", None)
    config.pop("expert_dtype", None)
    config["quantization_config"] = quantization_config(target, plain_modules(jobs))
    return json.dumps(config, indent=2) + "\n"


def _create_shards(folder: Path, jobs: list[Job], shard_bytes: int) -> dict[str, StoredTensor]:
    shards: list[list[TensorSpec]] = []
    room = 0
    for job in jobs:
        size = sum(spec.nbytes for spec in job.outputs)
        if size > room:
            shards.append([])
            room = shard_bytes
        shards[-1] += job.outputs
        room -= size
    return {
        tensor.name: tensor
        for number, specs in enumerate(shards, 1)
        for tensor in create_shard(folder / f"model-{number:05}-of-{len(shards):05}.safetensors", specs)
    }
