"""Carries out jobs on all cores, a chunk of rows at a time."""

import math
import os
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby

from shunter import _core
from shunter.quantize.formats import BLOCK, Format
from shunter.quantize.plan import Job, has_blocks, scale_rows
from shunter.quantize.tensors import ELEMENT_BYTES, StoredTensor

WORKING_BYTES = 256 << 20  # This is the memory budget of all threads together.
BYTES_PER_VALUE = 6  # A value takes this much at most: as FP8, as F32 and as the result.


@dataclass(frozen=True)
class LayerError:
    layer: str
    weights: int
    relative_error: float  # This is the norm of the errors over that of the weights.
    worst_tensor: str
    worst_relative_error: float


@dataclass
class _Squares:
    errors: float = 0
    weights: float = 0

    def ratio(self) -> float:
        return math.sqrt(self.errors / self.weights) if self.weights else 0.0


@dataclass(frozen=True)
class Workers:
    target: Format
    seed: int | None
    outputs: Mapping[str, StoredTensor]
    advance: Callable[[int], None]  # This reports progress, in bytes of the source.

    def run(self, jobs: list[Job]) -> list[LayerError]:
        largest = (
            max(min(job.chunk_rows, len(job.rows)) * job.source.columns for job in jobs) * BYTES_PER_VALUE
        )
        pool = ThreadPoolExecutor(max(1, min(len(os.sched_getaffinity(0)), WORKING_BYTES // largest)))
        try:
            layers = groupby(jobs, lambda job: job.layer)
            return [error for _, layer in layers for error in self._convert_layer(pool, list(layer))]
        finally:
            pool.shutdown(cancel_futures=True)

    def _convert_layer(self, pool: ThreadPoolExecutor, jobs: list[Job]) -> Iterator[LayerError]:
        """NVFP4 reads a layer twice, the second time from the page cache if that holds one."""
        chunks = [(job, rows) for job in jobs for rows in job.chunks()]
        peaks: dict[object, float] = defaultdict(float)
        if self.target is Format.nvfp4:
            searches = [(job, pool.submit(_peak, job, rows)) for job, rows in chunks if job.scale_group]
            for job, peak in searches:
                peaks[job.scale_group] = max(peaks[job.scale_group], peak.result())

        results = [pool.submit(self._convert, job, rows, peaks[job.scale_group]) for job, rows in chunks]
        layer, by_tensor = _Squares(), defaultdict[str, _Squares](_Squares)
        for (job, rows), result in zip(chunks, results, strict=True):
            if squares := result.result():
                for total in (layer, by_tensor[job.outputs[0].name.rpartition(".")[0]]):
                    total.errors += squares.errors
                    total.weights += squares.weights
            self.advance(len(rows) * job.source.row_bytes)
        if by_tensor:
            worst = max(by_tensor, key=lambda name: by_tensor[name].ratio())
            count = sum(len(job.rows) * job.source.columns for job in jobs if job.scale_group)
            yield LayerError(jobs[0].layer, count, layer.ratio(), worst, by_tensor[worst].ratio())

    def _convert(self, job: Job, rows: range, peak: float) -> _Squares | None:
        outputs = [self.outputs[spec.name] for spec in job.outputs]
        row = rows.start - job.rows.start
        place = (job.source.columns, job.source.name, rows.start)
        if not job.scale_group:
            data, dtype = _read(job, rows, decoded_as=outputs[0].dtype)
            if not dtype.startswith("I"):
                _core.peak_of(data, dtype, *place)  # The call refuses NaN and infinity.
            outputs[0].write(row, data)
            return None
        data, dtype = _read(job, rows)
        global_scale = _core.global_scale_for(peak)
        values, scales, errors, weights = _core.quantize_rows(
            data, dtype, *place, self.target, global_scale, self.seed
        )
        outputs[0].write(row, values)
        outputs[1].write(row // BLOCK if self.target is Format.fp8 else row, scales)
        if self.target is Format.nvfp4 and row == 0:
            outputs[2].write(0, struct.pack("<f", global_scale))
        if self.target is Format.int4 and row == 0:
            outputs[2].write(0, struct.pack("<2q", len(job.rows), job.source.columns))
        return _Squares(errors, weights)


def _peak(job: Job, rows: range) -> float:
    return _core.peak_of(*_read(job, rows), job.source.columns, job.source.name, rows.start)


def _read(job: Job, rows: range, decoded_as: str = "F32") -> tuple[bytes, str]:
    data = job.source.read(rows)
    if job.scales is None:
        return data, job.source.dtype
    per_row = not has_blocks(job.source, job.scales)
    scales = (
        _row_scales(job.source, job.scales, rows)
        if per_row
        else job.scales.read(scale_rows(job.source, rows))
    )
    decoded = _core.decode_rows(
        data, scales, job.scales.dtype, job.source.columns, Format.fp8, dtype=decoded_as, per_row=per_row
    )
    return decoded, decoded_as


def _row_scales(tensor: StoredTensor, scales: StoredTensor, rows: range) -> bytes:
    """The scale of each of `rows`, in per-channel or per-tensor FP8."""
    covered, size = tensor.rows // (scales.rows * scales.columns), ELEMENT_BYTES[scales.dtype]
    first, last = (row // covered // scales.columns for row in (rows[0], rows[-1]))
    stored = scales.read(range(first, last + 1))
    starts = ((row // covered - first * scales.columns) * size for row in rows)
    return b"".join(stored[start : start + size] for start in starts)
