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
LAYER = re.compile(r".*?\b(?:layers|blocks)\.\d+")
CHUNK_VALUES = 1 << 20
FLOATS = ("BF16", "F16", "F32")


@dataclass(frozen=True, slots=True)
class Job:
    """Some rows of a source tensor, and the tensors that they become."""

    source: StoredTensor
    rows: range
    outputs: list[TensorSpec]
    # These are the source's scales, if it is FP8 that must be decoded.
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
    scales_of = {name: scales for name in tensors if (scales := _find_scales(name, tensors))}
    scale_names = {scales.name for scales in scales_of.values()}
    for name in sorted(tensors.keys() - scale_names, key=_natural_order):
        if name.endswith("input_scale"):  # It was calibrated for the source's format.
            continue
        tensor, scales = tensors[name], scales_of.get(name)
        whole = range(tensor.rows)
        _require_known_scheme(tensor, scales, target)
        if scales and target is Format.fp8 and not FUSED.fullmatch(name):
            spec = TensorSpec(f"{name}_scale_inv", scales.dtype, scales.shape)
            jobs += [Job(tensor, whole, [tensor]), Job(scales, range(scales.rows), [spec])]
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


def has_blocks(tensor: StoredTensor, scales: StoredTensor) -> bool:
    """Whether FP8 has a scale for each block. If not, each scale covers one or more whole rows."""
    return scales.shape == (*tensor.shape[:-2], *(-(-size // BLOCK) for size in tensor.shape[-2:]))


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
        if scales and has_blocks(tensor, scales) and rows.start % tensor.shape[-2] % BLOCK != 0:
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


def _find_scales(name: str, tensors: Mapping[str, StoredTensor]) -> StoredTensor | None:
    if tensors[name].dtype != "F8_E4M3":
        return tensors.get(f"{name}_scale_inv")
    names = (
        f"{name}_scale_inv",
        f"{name}_scale",
        f"{name}_weight_scale",
        f"{name.removesuffix('.weight')}.scale",
    )
    return next((tensors[one] for one in names if one in tensors), None)


def _require_known_scheme(tensor: StoredTensor, scales: StoredTensor | None, target: Format) -> None:
    # Integers outside a projection are a table, such as the experts of each token.
    is_table = tensor.dtype in ("I32", "I64") and not _core.is_projection(tensor.name.rpartition(".")[0])
    if scales is None and (tensor.dtype in FLOATS or is_table):
        return
    if scales is None or (scales.dtype not in FLOATS and not has_blocks(tensor, scales)):
        raise InvalidInput(
            f"{tensor.name} has type {tensor.dtype} and is not block FP8: only BF16, F16, F32 and block, "
            "per-channel or per-tensor FP8 can be converted, so start from the original checkpoint"
        )
    is_fp8 = tensor.dtype == "F8_E4M3" and len(tensor.shape) >= 2
    if is_fp8 and has_blocks(tensor, scales):
        return
    if not is_fp8 or tensor.rows % (scales.rows * scales.columns) != 0:
        raise InvalidInput(
            f"{scales.name} has shape {list(scales.shape)}, which is not that of FP8's scales "
            f"for {tensor.dtype} of shape {list(tensor.shape)}"
        )
    if target is Format.fp8:
        raise InvalidInput(
            f"{tensor.name} is already FP8, with scales for its rows or for the tensor: "
            "serve it as it is, since rounding it to blocks would only lose accuracy"
        )
