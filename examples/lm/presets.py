"""Sizes that suit the device."""

import dataclasses
from typing import Any, Literal

_WIDE_GPU_BYTES = 24 * 2**30


@dataclasses.dataclass(frozen=True)
class Sizes:
    steps: int
    width: int
    layers: int
    batch: int
    seq_len: int

    def __post_init__(self) -> None:
        for name, size in dataclasses.asdict(self).items():
            if size < 1:
                raise ValueError(f"--{name.replace('_', '-')} must be positive, but is {size}")


CPU = Sizes(steps=400, width=128, layers=2, batch=8, seq_len=64)
SMALL_GPU = Sizes(steps=300, width=512, layers=4, batch=16, seq_len=256)
# Quantizing grows with the width and multiplying with its square, so FP8 wins only when wide.
WIDE_GPU = Sizes(steps=200, width=4096, layers=2, batch=32, seq_len=512)


def choose_sizes(device: Any, *, fast_fp8: bool) -> Sizes:
    if device.platform == "cpu":
        return CPU
    # Some allocators report no limit. Every whole GPU with fast FP8 has memory enough.
    memory = (device.memory_stats() or {}).get("bytes_limit") or _WIDE_GPU_BYTES
    return WIDE_GPU if fast_fp8 and memory >= _WIDE_GPU_BYTES else SMALL_GPU


def choose_head_dim(device: Any) -> int:
    return 32 if device.platform == "cpu" else 128


def choose_attention(device: Any) -> Literal["xla", "cudnn"]:
    has_cudnn = device.device_kind.startswith("NVIDIA") and float(device.compute_capability) >= 8
    return "cudnn" if has_cudnn else "xla"
