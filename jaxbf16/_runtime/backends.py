"""The names of the back ends, and whether the native ones can serve a platform."""

from collections.abc import Sequence
from typing import Literal, get_args

import jax

from jaxbf16._runtime.capabilities import Device, compute_capability, why_no_kernels
from jaxbf16._runtime.warn import warn_once

Backend = Literal["auto", "xla", "cublaslt", "cuda"]
"""The type of a `backend` argument, which says what runs an op.

| Name | Runs | Serves |
|---|---|---|
| `"xla"` | Plain JAX, on any device | Every op |
| `"cuda"` | Our kernels | `quantize`, `split`, `fp8_gemm` and the layers |
| `"cublaslt"` | cuBLASLt | `fp8_gemm`, `bf16_gemm`, and the layers but for `moe` and `ragged_dot` |
| `"auto"` | On a Hopper GPU, the faster of those two for the shape; elsewhere `"xla"` | Every op |

The choice is made when a program is lowered. A named back end that cannot serve raises a
`ValueError` that says why. If `"auto"` falls back to `"xla"` on a GPU, it warns once.
"""

GPU_PLATFORMS = ("cuda", "rocm")
SMS_OF_H100_SXM = 132


def check_backend(op: str, backend: Backend, native: Sequence[Backend]) -> None:
    """Checks a name against those that an op has: "auto", "xla" and its `native` ones."""
    offered = ("auto", "xla", *native)
    if backend not in offered:
        problem = "does not implement it" if backend in get_args(Backend) else "is not a back end"
        raise ValueError(f"{op}: backend must be one of {offered}; {backend!r} {problem}")


def lowering_platform(device: Device) -> str:
    """The name under which JAX lowers a program for `device`."""
    if device.platform != "gpu":
        return device.platform
    return "cuda" if compute_capability(device) else "rocm"


def kernels_serve(op: str, requested: Backend, platform: str) -> bool:
    """Whether custom calls run on `platform`. If not, a named back end raises and "auto" warns."""
    obstacle = _why_no_kernels_on(platform)
    if obstacle and requested != "auto":
        raise ValueError(
            f'{op}: the {requested!r} back end cannot serve: {obstacle}. Use backend="xla" or '
            '"auto" to run without it.'
        )
    if obstacle and platform in GPU_PLATFORMS:
        warn_once(
            f'running on the slow "xla" back end, because {obstacle}. Pass backend="xla" to '
            "accept that without a warning."
        )
    return not obstacle


def multiprocessor_count() -> int:
    """The SMs of this machine's GPU, or of an H100 if the program is for another machine."""
    device = _local_gpu()
    return SMS_OF_H100_SXM if device is None else device.core_count


def _why_no_kernels_on(platform: str) -> str:
    if platform != "cuda":
        return f"the kernels need an NVIDIA Hopper GPU, and the program is for {platform}"
    # If the program is for another machine, the handler checks the device there.
    device = _local_gpu()
    return "" if device is None else why_no_kernels(device)


def _local_gpu() -> Device | None:
    try:
        return jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None
