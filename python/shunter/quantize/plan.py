"""What becomes of each tensor, decided from the files' headers alone."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from shunter import _core
from shunter._core import InvalidInput
from shunter.quantize.formats import BLOCK, MICROSCALED_WIDTH, Format, tensors_for
from shunter.quantize.tensors import StoredTensor, TensorSpec

# Other programs read quantised experts only one by one.
FUSED = re.compile(r"(.*)\.(?:experts\.(gate_up_proj|down_proj)|(input_linear|output_linear)\.weight)")
LAYER = re.compile(r".*?\blayers\.\d+")
CHUNK_VALUES = 1 << 20


@dataclass(frozen=True, slots=True)
class Job:
    """Some rows of a source tensor, and the tensors that they become."""

    source: StoredTensor
    rows: range
    outputs: list[TensorSpec]
    # These are the source's scales, if it is block FP8 that must be decoded.
    scales: StoredTensor | None = None
    # This is set if the rows are quantised. Jobs of one group share a global scale.
    scale_group: tuple[str, int] | None = None

    @property
    def layer(self) -> str:
        return found[0] if (found := LAYER.match(self.source.name)) else ""

    @property
    def chunk_rows(self) -> int:
        """The rows in one chunk of work: whole scale blocks, if the source or the output has scales."""
        rows = max(1, CHUNK_VALUES // self.source.columns)
        return max(1, rows // BLOCK) * BLOCK if self.scales or self.scale_group else rows

    def chunks(self) -> Iterator[range]:
        return (
            self.rows[start : start + self.chunk_rows] for start in range(0, len(self.rows), self.chunk_rows)
        )


def plan_jobs(tensors: Mapping[str, StoredTensor], target: Format) -> list[Job]:
    """Returns the jobs in order of layers."""
    jobs: list[Job] = []
    for name in sorted(tensors, key=_natural_order):
        tensor, scales = tensors[name], tensors.get(f"{name}_scale_inv")
        _require_known_scheme(tensor, tensors)
        whole = range(tensor.rows)
        if name.endswith("_scale_inv") and name.removesuffix("_scale_inv") in tensors:
            continue
        if scales:
            _require_blocks(tensor, scales)
        if scales and target is Format.fp8 and not FUSED.fullmatch(name):
            jobs += [Job(tensor, whole, [tensor]), Job(scales, range(scales.rows), [scales])]
        elif _core.is_projection(name):
            jobs += _projection_jobs(tensor, scales, target)
        else:
            # Granite's name for its router goes with its fused experts.
            renamed = name.replace(".router.layer.weight", ".router.weight")
            jobs.append(
                Job(
                    tensor,
                    whole,
                    [TensorSpec(renamed, "BF16" if scales else tensor.dtype, tensor.shape)],
                    scales,
                )
            )
    return jobs


def plain_modules(jobs: list[Job]) -> set[str]:
    """The modules that stay unquantised, except for norms, which compressed-tensors knows by name."""
    outputs = (job.outputs[0] for job in jobs if not job.scale_group)
    return {
        spec.name.removesuffix(".weight")
        for spec in outputs
        if spec.name.endswith(".weight") and not spec.name.endswith("norm.weight") and spec.dtype != "F8_E4M3"
    }


def scale_rows(tensor: StoredTensor, rows: range) -> range:
    """The rows of block FP8's scales for `rows`, which start a block of one matrix."""
    height = tensor.shape[-2]
    matrix, row = divmod(rows.start, height)
    first = matrix * -(-height // BLOCK) + row // BLOCK
    return range(first, first + -(-len(rows) // BLOCK))


def _natural_order(name: str) -> list[str]:
    return [part.zfill(12) if part.isdigit() else part for part in name.split(".")]


def _projection_jobs(tensor: StoredTensor, scales: StoredTensor | None, target: Format) -> Iterator[Job]:
    if target is not Format.fp8 and tensor.columns % MICROSCALED_WIDTH != 0:
        raise InvalidInput(
            f"{tensor.name} has rows of {tensor.columns} values, "
            f"but {target} needs a multiple of {MICROSCALED_WIDTH}"
        )
    leader = _core.sharing_global_scale(tensor.name)[0]
    for module, rows in _matrices(tensor):
        outputs = tensors_for(target, module, len(rows), tensor.columns)
        if scales and rows.start % tensor.shape[-2] % BLOCK != 0:
            raise InvalidInput(f"{tensor.name} must be split inside one of its blocks of {BLOCK} rows")
        if scales and target is Format.fp8:
            yield Job(tensor, rows, outputs[:1])
            yield Job(
                scales,
                scale_rows(tensor, rows),
                [TensorSpec(outputs[1].name, scales.dtype, outputs[1].shape)],
            )
        else:
            yield Job(tensor, rows, outputs, scales, scale_group=(leader, rows.start // tensor.shape[-2]))


def _matrices(tensor: StoredTensor) -> Iterator[tuple[str, range]]:
    """The modules that a projection is written as."""
    fused = FUSED.fullmatch(tensor.name)
    if not fused and len(tensor.shape) == 2:
        yield tensor.name.removesuffix(".weight"), range(tensor.rows)
        return
    gated = fused and (fused[2] or fused[3]) in ("gate_up_proj", "input_linear")
    parts = ["gate_proj", "up_proj"] if gated else ["down_proj"]
    if not fused or len(tensor.shape) != 3 or tensor.shape[1] % len(parts) != 0:
        raise InvalidInput(f"{tensor.name} has shape {list(tensor.shape)}, which no such projection has")
    height = tensor.shape[1] // len(parts)
    for index, first in enumerate(range(0, tensor.rows, height)):
        expert, part = divmod(index, len(parts))
        yield f"{fused[1]}.experts.{expert}.{parts[part]}", range(first, first + height)


def _require_known_scheme(tensor: StoredTensor, tensors: Mapping[str, StoredTensor]) -> None:
    block_fp8 = tensor.dtype == "F8_E4M3" and f"{tensor.name}_scale_inv" in tensors
    if tensor.dtype not in ("BF16", "F16", "F32") and not block_fp8:
        raise InvalidInput(
            f"{tensor.name} has type {tensor.dtype} and is not block FP8: "
            "only BF16, F16, F32 and block FP8 can be converted, so start from the original checkpoint"
        )


def _require_blocks(tensor: StoredTensor, scales: StoredTensor) -> None:
    blocks = (*tensor.shape[:-2], *(-(-size // BLOCK) for size in tensor.shape[-2:]))
    if tensor.dtype != "F8_E4M3" or len(tensor.shape) < 2 or scales.shape != blocks:
        raise InvalidInput(
            f"{scales.name} has shape {list(scales.shape)}, which is not that of block FP8's scales "
            f"for {tensor.dtype} of shape {list(tensor.shape)}"
        )
