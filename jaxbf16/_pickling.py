"""Keeps pickles readable, wherever a public class or function is defined."""

import inspect
import sys
import types
from collections.abc import Iterable

PACKAGE = "jaxbf16"

# Pickles of format version 1 name these modules, which no longer exist.
FORMER_MODULES = {
    "_amp": ("autocast", "cast_params", "explain", "master_weights"),
    "_distributed": ("clipping",),
    "_linear": (
        "dot_general",
        "einsum",
        "prequantize",
        "primitive",
        "ragged_dot",
        "recipe",
        "swiglu",
    ),
    "_ops": ("bf16_gemm", "fp8_gemm", "quantized"),
}


def publish(objects: Iterable[object]) -> None:
    """Makes classes and functions pickle under the package's name, and load from former modules."""
    by_name = {x.__name__: x for x in objects if inspect.isclass(x) or inspect.isfunction(x)}
    for published in by_name.values():
        published.__module__ = PACKAGE
    for folder, files in FORMER_MODULES.items():
        for name in (f"{PACKAGE}.{folder}", *(f"{PACKAGE}.{folder}.{file}" for file in files)):
            if name not in sys.modules:
                sys.modules[name] = types.ModuleType(name)
                vars(sys.modules[name]).update(by_name)
