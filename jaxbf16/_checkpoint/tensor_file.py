"""One safetensors file: what it holds, and the bytes of each tensor.

The safetensors package checks and writes files. It cannot give FP8 to NumPy, short of copying a
whole file twice, so tensors are read from the offsets in the header.
"""

import dataclasses
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from jaxbf16._core.dtypes import DType

DTYPES: dict[str, DType] = {
    "BOOL": np.dtype(bool),
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "C64": np.dtype(np.complex64),
    "BF16": np.dtype(jnp.bfloat16),
    "F8_E4M3": np.dtype(jnp.float8_e4m3fn),
    "F8_E5M2": np.dtype(jnp.float8_e5m2),
    "F8_E8M0": np.dtype(jnp.float8_e8m0fnu),
}
_LENGTH_BYTES = 8


@dataclasses.dataclass(frozen=True)
class Stored:
    """A tensor that has not been read yet."""

    file: Path
    name: str
    dtype: DType
    shape: tuple[int, ...]
    offset: int
    version: tuple[int, int]  # of the file, when its header was read

    def __str__(self) -> str:
        return f"{self.name!r} in {self.file}"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, index: Any = ...) -> np.ndarray:
        """Copies a part, and touches no other. A view would change, or crash, with the file."""
        if 0 in self.shape:
            return np.zeros(self.shape, self.dtype)[index]
        with self.file.open("rb") as stream:
            if _version(stream) != self.version:  # or else two checkpoints would be mixed
                raise OSError(f"cannot read {self}: the file changed during the load")
            return np.array(np.memmap(stream, self.dtype, "r", self.offset, self.shape)[index])


def list_tensors(file: Path) -> dict[str, Stored]:
    with file.open("rb") as stream:
        version = _version(stream)
    try:
        with safetensors.safe_open(file, "numpy"):
            pass
    except safetensors.SafetensorError as error:
        raise ValueError(_describe_damage(file, error)) from None
    start, entries = _read_header(file)
    tensors = {}
    for name, entry in entries.items():
        if entry["dtype"] not in DTYPES:
            raise ValueError(f"{name!r} in {file} has the unsupported dtype {entry['dtype']}")
        dtype, shape = DTYPES[entry["dtype"]], tuple(entry["shape"])
        tensors[name] = Stored(file, name, dtype, shape, start + entry["data_offsets"][0], version)
    return tensors


def write_tensors(file: Path, tensors: Mapping[str, np.ndarray]) -> None:
    # safetensors writes from an array's address, whatever its strides.
    dense = {name: np.asarray(x, order="C") for name, x in tensors.items()}
    file.touch()
    usual_mode = file.stat().st_mode
    try:
        # Transformers asks for this mark. The bytes are the same for every framework.
        safetensors.numpy.save_file(dense, file, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot write {file}: {error}") from None
    file.chmod(usual_mode)  # safetensors leaves it readable by its owner alone


def _version(stream: BinaryIO) -> tuple[int, int]:
    status = os.fstat(stream.fileno())
    return status.st_size, status.st_mtime_ns


def _read_header(file: Path) -> tuple[int, dict[str, Any]]:
    """Where the data starts, and each tensor's entry in the order of the data."""
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
        if length > os.fstat(stream.fileno()).st_size:
            raise ValueError("the header is longer than the file")
        header = json.loads(stream.read(length))
    header.pop("__metadata__", None)
    entries = sorted(header.items(), key=lambda item: item[1]["data_offsets"])
    return _LENGTH_BYTES + length, dict(entries)


def _describe_damage(file: Path, error: Exception) -> str:
    size = file.stat().st_size
    try:
        start, entries = _read_header(file)
        ends = {name: start + entry["data_offsets"][1] for name, entry in entries.items()}
    except (ValueError, TypeError, LookupError, AttributeError):
        ends = {}
    if cut := [name for name, end in ends.items() if end > size]:
        return (
            f"{file} is truncated: it has {size} bytes of {max(ends.values())}, and ends before "
            f"{cut[0]!r} does. Download or copy it again."
        )
    with file.open("rb") as stream:
        if stream.read(64).startswith(b"version https://git-lfs"):
            return f"{file} is a Git LFS pointer, not the tensors. Run `git lfs pull`."
    return f"{file} ({size} bytes) is truncated or is not a safetensors file: {error}"
