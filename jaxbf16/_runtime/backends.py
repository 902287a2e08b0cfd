"""Chooses the back end of an op, when the op is lowered."""

from collections.abc import Sequence
from typing import Literal, get_args

import jax

from jaxbf16._runtime.capabilities import why_no_kernels
from jaxbf16._runtime.warn import warn_once

Backend = Literal["auto", "xla", "cublaslt", "cuda"]

GPU_PLATFORMS = ("cuda", "rocm")


def check_backend(op: str, backend: Backend, native: Sequence[Backend]) -> None:
    """Checks a name against those that an op has: "auto", "xla" and its `native` ones."""
    offered = ("auto", "xla", *native)
    if backend not in offered:
        problem = "does not implement it" if backend in get_args(Backend) else "is not a back end"
        raise ValueError(f"{op}: backend must be one of {offered}; {backend!r} {problem}")


def _why_no_kernels_on(platform: str) -> str:
    if platform != "cuda":
        return f"the kernels need an NVIDIA Hopper GPU, and the program is for {platform}"
    try:
        device = jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return ""  # The program is for another machine, where the handler checks the device.
    return why_no_kernels(device)


def choose(op: str, requested: Backend, native: Sequence[Backend], platform: str) -> Backend:
    """Gives "xla", or else `requested`: with "auto", the op picks among its `native` ones."""
    if requested == "xla" or not native:
        return "xla"
    obstacle = _why_no_kernels_on(platform)
    if not obstacle:
        return requested
    if requested != "auto":
        raise ValueError(
            f'{op}: the {requested!r} back end cannot serve: {obstacle}. Use backend="xla" or '
            '"auto" to run without it.'
        )
    if platform in GPU_PLATFORMS:
        warn_once(
            f'running on the slow "xla" back end, because {obstacle}. Pass backend="xla" to '
            "accept that without a warning."
        )
    return "xla"
