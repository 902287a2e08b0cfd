"""What a device can do."""

import dataclasses
from typing import Any

import jax

from jaxbf16._runtime import extension

Device = Any  # jax.Device is not usable as a type.

HOPPER = (9, 0)
FIRST_WITH_BF16 = (8, 0)


@dataclasses.dataclass(frozen=True)
class Capabilities:
    """The answer of `capabilities`.

    Attributes:
        bf16: Whether the device computes in bfloat16.
        fp8_gemm: Whether a fast path exists for `fp8_gemm`. Without one it still runs, slowly.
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
    """Why the custom calls cannot run on `device`; or nothing, with their handlers registered."""
    capability = compute_capability(device)
    if capability != HOPPER:
        found = f" has {device.compute_capability}" if capability else " is not an NVIDIA GPU"
        return (
            "the kernels need an NVIDIA Hopper GPU (compute capability 9.0), and "
            f"{device.device_kind}{found}"
        )
    try:
        extension.register()
    except extension.Unavailable as error:
        return str(error)
    return ""


def capabilities(device: Device | None = None) -> Capabilities:
    """Reports what `device` supports. The default is the device that JAX computes on."""
    if device is None:
        default = jax.default_device.value
        device = (
            default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]
        )
    if not hasattr(device, "device_kind"):
        raise TypeError(f"capabilities: device must be one of jax.devices(), got {device!r}")
    bf16 = (compute_capability(device) or FIRST_WITH_BF16) >= FIRST_WITH_BF16
    no_bf16 = "" if bf16 else "bf16 needs compute capability 8.0 or later"
    no_kernels = why_no_kernels(device)
    return Capabilities(bf16, not no_kernels, "; ".join(filter(None, [no_bf16, no_kernels])))
