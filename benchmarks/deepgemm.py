"""DeepGEMM as a contender, where it is installed. It runs under PyTorch, on JAX's buffers."""

import importlib
import importlib.util
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from case import ROW
from timer import Contender

from jaxbf16 import Quantized


def is_installed() -> bool:
    return importlib.util.find_spec("deep_gemm") is not None


def contender(sets: Sequence[Sequence[Quantized]], expected: jax.Array, flops: float) -> Contender:
    """`sets` holds a and b, with 1x128 scales transposed. `expected` is the first's product."""
    torch, deep_gemm = map(importlib.import_module, ("torch", "deep_gemm"))

    def shared(q: Quantized) -> tuple[Any, Any]:
        values, scales = map(torch.from_dlpack, jax.block_until_ready((q.values, q.scales)))
        return values, scales.T if q.block == ROW else scales

    reference = torch.from_dlpack(expected.astype(jnp.float32).block_until_ready())
    dtype = getattr(torch, expected.dtype.name)
    calls = [(shared(a), shared(b), torch.zeros_like(reference, dtype=dtype)) for a, b in sets]
    by_row = sets[0][1].block == ROW

    def run_all() -> None:
        for a, b, out in calls:
            # With both operands in 1x128 blocks, it can only add to its result.
            deep_gemm.fp8_gemm_nt(a, b, out, out if by_row else None, (1, *sets[0][1].block))

    run_all()  # Compiles.
    if torch.dist(calls[0][2].float(), reference) > 1e-2 * reference.norm():
        raise RuntimeError("DeepGEMM and fp8_gemm disagree")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run_all()

    def launch() -> Any:
        graph.replay()
        return torch.cuda.current_stream().record_event(), calls  # The graph needs those alive.

    return Contender("DeepGEMM", launch, flops, len(sets), lambda mark: mark[0].synchronize())
