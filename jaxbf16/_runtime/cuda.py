"""Finds a driver or a JAX that is older than the CUDA 13 that the kernels need."""

import ctypes
import importlib.metadata
import re

# CUDA numbers its versions as 1000 * major + 10 * minor.
CUDA_13 = 13000

INSTALL_CUDA_13 = "install jaxbf16's cuda13 extra"
REPLACE_CUDA_12 = (
    "first run `pip uninstall jax-cuda12-plugin jax-cuda12-pjrt`, since JAX breaks with two CUDA "
    f"plugins, and then {INSTALL_CUDA_13}"
)


def driver_version() -> int | None:
    """The newest CUDA that the NVIDIA driver can run, or None without a driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    return None if driver.cuDriverGetVersion(ctypes.byref(version)) else version.value


def why_driver_is_too_old() -> str:
    version = driver_version()
    if version is None or version >= CUDA_13:
        return ""
    return (
        f"the NVIDIA driver runs CUDA {_formatted(version)} at most, and the kernels need CUDA 13; "
        "upgrade the driver to 580 or later"
    )


def why_jax_is_too_old(platform_version: str) -> str:
    """Reads the CUDA that JAX's plugin was built for from its `platform_version`."""
    found = re.search(r"cuda (\d+)", platform_version, re.IGNORECASE)
    if not found or int(found[1]) >= CUDA_13:
        return ""
    return (
        f"JAX runs on CUDA {_formatted(int(found[1]))}, and the kernels need CUDA 13; "
        f"{REPLACE_CUDA_12}"
    )


def how_to_install() -> str:
    """The remedy for missing CUDA 13 libraries."""
    try:
        importlib.metadata.version("jax-cuda12-plugin")
    except importlib.metadata.PackageNotFoundError:
        return INSTALL_CUDA_13
    return REPLACE_CUDA_12


def _formatted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"
