"""What a device can do."""

import dataclasses
import functools
import re
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxbf16._runtime import cuda, extension
from jaxbf16._runtime.warn import warn_once

Device = Any  # jax.Device is not usable as a type.

HOPPER = (9, 0)
FIRST_WITH_BF16 = (8, 0)
AMD_WITHOUT_BF16 = re.compile(r"gfx([6-8]..|90[0-69c]|10..)")  # GCN, Vega, and RDNA 1 and 2.


@dataclasses.dataclass(frozen=True)
class Capabilities:
    """The answer of `capabilities`.

    Attributes:
        bf16: Whether the device computes in bfloat16.
        fp8_gemm: Whether the FP8 kernels can run. Without them, every op still runs, slowly.
        why: The reason for what is missing, and the remedy. Empty if nothing is missing.
    """

    bf16: bool
    fp8_gemm: bool
    why: str


def compute_capability(device: Device) -> tuple[int, ...] | None:
    """An NVIDIA GPU's (major, minor), and None for any other device."""
    if device.platform != "gpu" or "cuda" not in device.client.platform_version.lower():
        return None
    return tuple(int(part) for part in device.compute_capability.split("."))


def why_no_kernels(device: Device) -> str:
    """Why the custom calls cannot run on `device`, or "" once it has registered their handlers."""
    capability = compute_capability(device)
    if capability != HOPPER:
        found = f" has {device.compute_capability}" if capability else " is not an NVIDIA GPU"
        why = (
            "the kernels need an NVIDIA Hopper GPU (compute capability 9.0), and "
            f"{device.device_kind}{found}"
        )
        # JAX falls back to the CPU if its CUDA is newer than the driver.
        return _joined(why, cuda.why_driver_is_too_old() if device.platform == "cpu" else "")
    version = device.client.platform_version
    if why := _joined(cuda.why_driver_is_too_old(), cuda.why_jax_is_too_old(version)):
        return why
    try:
        extension.register()
    except extension.Unavailable as error:
        return str(error)
    return ""


def why_no_bf16(device: Device) -> str:
    """Why `device` cannot compute in bf16, or nothing if it can."""
    if device.platform in ("cpu", "tpu"):
        return ""
    if capability := compute_capability(device):
        needs = f"bf16 needs compute capability 8.0 or later, and {device.device_kind} has"
        return "" if capability >= FIRST_WITH_BF16 else f"{needs} {device.compute_capability}"
    if architecture := re.match(r"gfx\w+", str(getattr(device, "compute_capability", ""))):
        needs = f"bf16 needs an AMD CDNA or RDNA 3 GPU, or later, and {device.device_kind} is"
        return f"{needs} {architecture[0]}" if AMD_WITHOUT_BF16.fullmatch(architecture[0]) else ""
    return _why_bf16_does_not_compile(device)


@functools.cache
def _why_bf16_does_not_compile(device: Device) -> str:
    x = jax.ShapeDtypeStruct(
        (8, 8), jnp.bfloat16, sharding=jax.sharding.SingleDeviceSharding(device)
    )
    try:
        jax.jit(lambda x: x @ x + x).lower(x).compile()
    except (RuntimeError, TypeError, ValueError) as error:
        return f"a bf16 matmul does not compile for {device.device_kind} ({error})"
    return ""


def default_device() -> Device:
    default = jax.default_device.value
    return default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]


def capabilities(device: Device | None = None) -> Capabilities:
    """Reports whether a device has bf16 and the fast FP8 kernels.

    Every CPU and TPU has bf16. So do NVIDIA's GPUs from compute capability 8.0, and AMD's CDNA and
    RDNA 3 or later. Any other device is asked to compile a tiny bf16 product.

    On a Hopper GPU, this also registers the custom calls, which a program that `jax.export` has
    loaded needs before it runs.

    Args:
        device: One of `jax.devices()`. The default is the device that JAX computes on.

    Returns:
        What the device has, and the reason for what it lacks.

    Raises:
        TypeError: If `device` is not a device.

    Examples:
        >>> found = jaxbf16.capabilities(jax.devices("cpu")[0])
        >>> found.bf16, found.fp8_gemm
        (True, False)
    """
    device = default_device() if device is None else device
    if not hasattr(device, "device_kind"):
        raise TypeError(f"capabilities: device must be one of jax.devices(), got {device!r}")
    no_bf16, no_kernels = why_no_bf16(device), why_no_kernels(device)
    return Capabilities(not no_bf16, not no_kernels, _joined(no_bf16, no_kernels))


def _joined(*reasons: str) -> str:
    return "; ".join(filter(None, reasons))


def is_supported(dtype: DTypeLike) -> bool:
    """Whether the default device computes in `dtype`. Warns once if it does not."""
    if dtype == jnp.bfloat16 and (why := why_no_bf16(default_device())):
        warn_once(f"autocast and cast_params stay in float32, because {why}.")
        return False
    return True
