"""DeepGEMM as a contender, where it is installed. It runs under PyTorch, on JAX's buffers."""

import importlib
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from case import ROW
from timer import Contender

from jaxbf16 import Quantized


def is_installed() -> bool:
    return importlib.util.find_spec("deep_gemm") is not None


def contender(sets: Sequence[Sequence[Quantized]], expected: jax.Array, flops: float) -> Contender:
    """`sets` holds a and b, with 1x128 scales transposed. `expected` is the first's product."""
    torch, deep_gemm = map(importlib.import_module, ("torch", "deep_gemm"))
    reference, block = _shared(expected), sets[0][1].block
    calls = [(_operand(a), _operand(b), torch.zeros_like(reference)) for a, b in sets]

    def run_all() -> Any:
        for a, b, out in calls:
            # With both operands in 1x128 blocks, it can only add to its result.
            deep_gemm.fp8_gemm_nt(a, b, out, out if block == ROW else None, (1, *block))
        return calls[0][2]

    return _in_graph(run_all, reference, flops, len(sets))


def grouped(sets: Sequence[Sequence[Any]], expected: jax.Array, flops: float) -> Contender:
    """The same for a, w and group sizes. It needs each group padded, which is not timed."""
    deep_gemm = importlib.import_module("deep_gemm")
    reference, multiple = _shared(expected), deep_gemm.get_mk_alignment_for_contiguous_layout()
    calls = []
    for a, w, sizes in sets:
        spans = [[g] * size + [-1] * (-size % multiple) for g, size in enumerate(sizes.tolist())]
        groups = np.concatenate(spans, dtype=np.int32)
        rows = np.cumsum(groups >= 0) - 1
        padded = Quantized(a.values[rows], a.scales[:, rows], ROW)
        out = reference.new_zeros((len(groups), w.shape[1]))
        calls.append((_operand(padded), _operand(w), out, _shared(jnp.asarray(groups))))
    kept = (calls[0][3] >= 0).nonzero().ravel()

    def run_all() -> Any:
        for call in calls:
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous(*call)
        return calls[0][2]

    return _in_graph(run_all, reference, flops, len(sets), kept)


def _shared(x: jax.Array) -> Any:
    return importlib.import_module("torch").from_dlpack(x.block_until_ready())


def _operand(q: Quantized) -> tuple[Any, Any]:
    return _shared(q.values), _shared(q.scales).T if q.block == ROW else _shared(q.scales)


def _in_graph(
    run_all: Callable[[], Any], reference: Any, flops: float, runs: int, rows: Any = ...
) -> Contender:
    """`run_all` gives the first result, whose `rows` must match `reference`."""
    torch = importlib.import_module("torch")
    if torch.dist(run_all()[rows].float(), reference.float()) > 1e-2 * reference.float().norm():
        raise RuntimeError("DeepGEMM and jaxbf16 disagree")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run_all()

    def launch() -> Any:
        graph.replay()
        return torch.cuda.current_stream().record_event(), run_all  # The graph needs its operands.

    return Contender("DeepGEMM", launch, flops, runs, lambda mark: mark[0].synchronize())
