"""cuBLASLt's blockwise FP8 GEMM called directly, with neither XLA nor our handler in the way."""

import ctypes
import functools
import itertools
from collections.abc import Callable
from ctypes import byref, c_float, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

import jax
import jax.numpy as jnp

from jaxbf16 import Quantized

# From cuda.h, library_types.h and cublasLt.h.
R_32F, R_16BF, R_8F_E4M3, COMPUTE_32F, OP_T = 0, 14, 28, 68, 1
TRANSA, A_SCALE_POINTER, B_SCALE_POINTER, A_SCALE_MODE, B_SCALE_MODE = 3, 17, 18, 31, 32
VEC128_32F, BLK128X128_32F = 4, 5
MAX_WORKSPACE_BYTES = 1
EVENT_DISABLE_TIMING = 2
HEURISTIC_RESULT_BYTES = 96  # It starts with the algorithm.

WORKSPACE_BYTES = 32 << 20  # What the manual recommends for Hopper.
EVENTS = 2


def call(function: Any, *arguments: Any) -> None:
    if status := function(*arguments):
        raise RuntimeError(f"{function.__name__} returned status {status}")


def create(function: Any, *arguments: Any) -> c_void_p:
    handle = c_void_p()
    call(function, byref(handle), *arguments)
    return handle


def address(array: jax.Array) -> c_void_p:
    return c_void_p(array.block_until_ready().unsafe_buffer_pointer())


class BareCublasLt:
    def __init__(self) -> None:
        self.workspace = jnp.zeros(WORKSPACE_BYTES, jnp.uint8)
        self.driver = ctypes.CDLL("libcuda.so.1")
        self.lt = ctypes.CDLL("libcublasLt.so.13")  # The copy that JAX has loaded.
        call(self.driver.cuCtxSetCurrent, create(self.driver.cuDevicePrimaryCtxRetain, 0))
        self.handle = create(self.lt.cublasLtCreate)
        events = [create(self.driver.cuEventCreate, EVENT_DISABLE_TIMING) for _ in range(EVENTS)]
        self.events = itertools.cycle(events)

    def record(self) -> c_void_p:
        """Marks the end of what has been launched. The last EVENTS marks can be waited for."""
        event = next(self.events)
        call(self.driver.cuEventRecord, event, None)
        return event

    def wait(self, event: c_void_p) -> None:
        call(self.driver.cuEventSynchronize, event)

    def plan(self, a: Quantized, b: Quantized, out: jax.Array) -> Callable[[], None]:
        """Gives a launch of `out = a @ b.mT`, for a in 1x128 and b in 128x128, K % 512 == 0."""
        lt, (m, k), n = self.lt, a.shape, b.shape[0]
        a_scales = a.scales.T
        matmul = create(lt.cublasLtMatmulDescCreate, COMPUTE_32F, R_32F)
        attributes: list[tuple[int, Any]] = [
            (TRANSA, c_int32(OP_T)),
            (A_SCALE_MODE, c_int32(BLK128X128_32F)),
            (A_SCALE_POINTER, address(b.scales)),
            (B_SCALE_MODE, c_int32(VEC128_32F)),
            (B_SCALE_POINTER, address(a_scales)),
        ]
        for name, value in attributes:
            size = c_size_t(ctypes.sizeof(value))
            call(lt.cublasLtMatmulDescSetAttribute, matmul, name, byref(value), size)
        of_b, of_a, of_out = (
            create(lt.cublasLtMatrixLayoutCreate, kind, c_uint64(r), c_uint64(c), c_int64(r))
            for kind, r, c in [(R_8F_E4M3, k, n), (R_8F_E4M3, k, m), (R_16BF, n, m)]
        )

        preference, size = create(lt.cublasLtMatmulPreferenceCreate), c_size_t(WORKSPACE_BYTES)
        prefer = lt.cublasLtMatmulPreferenceSetAttribute
        call(prefer, preference, MAX_WORKSPACE_BYTES, byref(size), c_size_t(8))
        best, found = ctypes.create_string_buffer(HEURISTIC_RESULT_BYTES), c_int32()
        problem = self.handle, matmul, of_b, of_a, of_out, of_out
        call(lt.cublasLtMatmulAlgoGetHeuristic, *problem, preference, 1, best, byref(found))

        product = byref(c_float(1)), address(b.values), of_b, address(a.values), of_a
        result = byref(c_float(0)), address(out), of_out, address(out), of_out
        arguments = self.handle, matmul, *product, *result, best, address(self.workspace), size
        launch = functools.partial(call, lt.cublasLtMatmul, *arguments, None)
        vars(launch)["keeps_alive"] = a, b, a_scales, out
        return launch
