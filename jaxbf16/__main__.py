"""`python -m jaxbf16`: versions, the back end of each op on each device, and a check of results.

`python -m jaxbf16 convert SOURCE DESTINATION` takes a model's checkpoint to FP8, or back to bf16.
"""

import argparse
import importlib.metadata
import platform
import sys
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import jaxbf16
from jaxbf16._checkpoint import convert
from jaxbf16._ops.gemm.bf16 import Bf16Gemm
from jaxbf16._ops.gemm.fp8 import Fp8Gemm
from jaxbf16._ops.quantize import Quantize
from jaxbf16._ops.split import Split
from jaxbf16._runtime import extension
from jaxbf16._runtime.capabilities import Device


def describe_extension() -> str:
    try:
        native = extension.load()
    except extension.Unavailable as error:
        return f"unavailable: {error}"
    cublaslt = extension.format_cublaslt_version(native.cublaslt_version())
    return f"built against jaxlib {native.jaxlib_version}, running with cuBLASLt {cublaslt}"


def relative_error(actual: ArrayLike, expected: np.ndarray) -> float:
    difference = np.asarray(actual, np.float64) - expected
    return float(np.linalg.norm(difference) / np.linalg.norm(expected))


def errors_and_bounds() -> Iterator[tuple[str, float, float]]:
    """Runs each op on the default device, against float64 NumPy."""
    random = np.random.default_rng(0)
    x, w, dy = (random.standard_normal(s, np.float32) for s in [(130, 384), (384, 200), (130, 200)])
    a, b = jaxbf16.quantize(x), jaxbf16.quantize(w.T, (128, 128))
    a64, b64 = (np.asarray(jaxbf16.dequantize(q), np.float64) for q in (a, b))
    yield "quantize", relative_error(jaxbf16.dequantize(a), x), 4e-2
    yield (
        "fp8_gemm",
        relative_error(jaxbf16.fp8_gemm(a, b, out_dtype=jnp.float32), a64 @ b64.T),
        3e-4,
    )
    narrow = x.astype(jnp.bfloat16)
    squares = narrow.astype(np.float64) @ narrow.astype(np.float64).T
    yield "bf16_gemm", relative_error(jaxbf16.bf16_gemm(narrow, narrow), squares), 3e-3
    yield "split", relative_error(jaxbf16.split(x, 1, 3), x[:, 128:256]), 0.0
    y, pullback = jax.vjp(jaxbf16.matmul, x, w)
    dx, dw = pullback(dy)
    x64, w64 = x.astype(np.float64), w.astype(np.float64)
    yield "matmul", relative_error(y, x64 @ w64), 5e-2
    yield "matmul dx", relative_error(dx, dy @ w64.T), 5e-2
    yield "matmul dw", relative_error(dw, x64.T @ dy), 5e-2


def report(device: Device) -> bool:
    """Prints one device's part, and says whether its results were right."""
    found = jaxbf16.capabilities(device)
    print(f"\n{device} ({device.device_kind}), bf16: {'yes' if found.bf16 else 'no'}")
    for op in (Quantize, Fp8Gemm, Bf16Gemm, Split):
        backend = " or ".join(op.native_backends) if found.fp8_gemm else "xla"
        print(f"  {op.name:<10} {backend:<17} {found.why or 'the fastest on a Hopper GPU'}")
    with jax.default_device(device):
        checks = list(errors_and_bounds())
    for name, error, bound in checks:
        verdict = "ok" if error <= bound else "WRONG"
        print(f"  check {name:<10} {verdict:<6} relative error {error:.1e}, bound {bound:.0e}")
    return all(error <= bound for _, error, bound in checks)


def check_installation() -> int:
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("jax", "jaxlib"))
    print(f"jaxbf16 {jaxbf16.__version__}, {versions}, Python {platform.python_version()}")
    print(f"extension: {describe_extension()}")
    verdicts = [report(device) for device in jax.local_devices()]
    return 0 if all(verdicts) else 1


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m jaxbf16",
        description="Without a command, shows each op's back end and checks its results.",
    )
    summary = "Converts a model's safetensors checkpoint to FP8 in 128x128 blocks, or to bf16."
    commands = parser.add_subparsers(dest="command")
    convert.add_arguments(commands.add_parser("convert", help=summary, description=summary))
    arguments = vars(parser.parse_args(argv))
    if arguments.pop("command") is None:
        return check_installation()
    try:
        convert.convert(**arguments)
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
