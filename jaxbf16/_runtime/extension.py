"""Loads the native extension, and registers its handlers with XLA."""

import functools
import importlib
import importlib.util
from types import ModuleType

import jax
import jaxlib
from packaging.version import Version

from jaxbf16._runtime import cuda

MODULE = "jaxbf16._native"
OLDEST_CUBLASLT = 120900


class Unavailable(Exception):
    """The extension cannot be used. The message gives the cause and the remedy."""


def format_cublaslt_version(version: int) -> str:
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"


def load() -> ModuleType:
    """Imports the extension, and checks it against the libraries that it will run with."""
    # Starting JAX's back ends loads its cuBLASLt first, so that the process holds only one.
    jax.devices()
    if importlib.util.find_spec(MODULE) is None:
        raise Unavailable(
            "this installation has no native extension; reinstall jaxbf16 on Linux without "
            "JAXBF16_PURE_PYTHON"
        )
    try:
        native = importlib.import_module(MODULE)
    except ImportError as error:
        raise Unavailable(
            f"the native extension does not load ({error}); it needs CUDA 13's cuBLAS, so "
            f"{cuda.how_to_install()}"
        ) from error
    if Version(native.jaxlib_version).release > Version(jaxlib.__version__).release:
        raise Unavailable(
            f"the native extension was built against jaxlib {native.jaxlib_version}, which is "
            f"newer than the installed {jaxlib.__version__}; rebuild jaxbf16 or upgrade JAX"
        )
    if (found := native.cublaslt_version()) < OLDEST_CUBLASLT:
        raise Unavailable(
            f"blockwise FP8 needs cuBLAS {format_cublaslt_version(OLDEST_CUBLASLT)} or later, "
            f"found {format_cublaslt_version(found)}; upgrade nvidia-cublas"
        )
    return native


@functools.cache
def register() -> None:
    """Makes the handlers known to XLA, once. Raises `Unavailable` if that cannot be done."""
    for target, handler in load().handlers().items():
        jax.ffi.register_ffi_target(target, handler, platform="CUDA")
