"""Tensors in safetensors files, read and written a few rows at a time.

The safetensors package maps whole files and writes whole tensors, so its memory grows with both.
"""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from shunter._core import InvalidInput
from shunter.checkpoint.files import read_json
from shunter.checkpoint.locate import INDEX, SINGLE_FILE

ELEMENT_BYTES = {
    "F32": 4,
    "BF16": 2,
    "F16": 2,
    "F8_E4M3": 1,
    "F8_E8M0": 1,
    "U8": 1,
    "I8": 1,
    "I32": 4,
    "I64": 8,
}
LENGTH_BYTES = 8


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """Rows are counted over every axis but the last."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def row_bytes(self) -> int:
        return self.columns * ELEMENT_BYTES[self.dtype]

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes


@dataclass(frozen=True, slots=True)
class StoredTensor(TensorSpec):
    path: Path
    offset: int

    def read(self, rows: range) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.offset + rows.start * self.row_bytes)
            data = file.read(len(rows) * self.row_bytes)
        if len(data) < len(rows) * self.row_bytes:
            raise InvalidInput(f"{self.path} was cut short while {self.name} was being read")
        return data

    def write(self, first_row: int, data: bytes) -> None:
        with self.path.open("r+b") as file:
            file.seek(self.offset + first_row * self.row_bytes)
            file.write(data)


class _Index(msgspec.Struct):
    weight_map: dict[str, str] = {}


def list_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Lists the tensors in the files that the engine would read. `check_files` must have passed."""
    single = folder / SINGLE_FILE
    files = {folder / name for name in read_json(folder / INDEX, _Index).weight_map.values()}
    if single.exists() and single not in files:
        files = {single}
    files = files or set(folder.glob("*.safetensors"))
    return {tensor.name: tensor for path in files for tensor in _read_header(path)}


def _read_header(path: Path) -> Iterator[StoredTensor]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(LENGTH_BYTES), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    for name, entry in header.items():
        offset = LENGTH_BYTES + length + entry["data_offsets"][0]
        yield StoredTensor(name, entry["dtype"], tuple(entry["shape"]), path, offset)


def create_shard(path: Path, specs: Sequence[TensorSpec]) -> list[StoredTensor]:
    """Writes only the header. The tensors may then be filled in any order."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts, end = {}, 0
    # Wide types come first, which aligns them all.
    for spec in sorted(specs, key=lambda spec: -ELEMENT_BYTES[spec.dtype]):
        starts[spec], end = end, end + spec.nbytes
        header[spec.name] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": [starts[spec], end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % LENGTH_BYTES)
    data = path.write_bytes(len(text).to_bytes(LENGTH_BYTES, "little") + text)
    return [
        StoredTensor(spec.name, spec.dtype, spec.shape, path, data + start) for spec, start in starts.items()
    ]
