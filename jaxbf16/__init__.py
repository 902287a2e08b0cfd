"""Low-precision training and inference for JAX on NVIDIA Hopper."""

import pkgutil as _pkgutil

from jaxbf16._amp.autocast import autocast
from jaxbf16._amp.cast_params import cast_params
from jaxbf16._amp.explain import explain
from jaxbf16._amp.master_weights import with_master_weights
from jaxbf16._checkpoint.load import load_checkpoint
from jaxbf16._checkpoint.save import save_checkpoint
from jaxbf16._distributed.clipping import clip_by_global_norm, global_norm
from jaxbf16._distributed.collectives import all_gather, pmean, psum, psum_scatter
from jaxbf16._distributed.split_across import split_across
from jaxbf16._linear.dot_general import dot_general, matmul
from jaxbf16._linear.einsum import einsum
from jaxbf16._linear.prequantize import Prequantized, prequantize
from jaxbf16._linear.primitive import saveable
from jaxbf16._linear.ragged_dot import ragged_dot
from jaxbf16._linear.recipe import Recipe
from jaxbf16._linear.swiglu import swiglu
from jaxbf16._ops.bf16_gemm import bf16_gemm
from jaxbf16._ops.dequantize import dequantize
from jaxbf16._ops.fp8_gemm import fp8_gemm
from jaxbf16._ops.quantize import quantize
from jaxbf16._ops.quantized import Quantized
from jaxbf16._ops.split import split
from jaxbf16._runtime.capabilities import capabilities
from jaxbf16._runtime.config import config
from jaxbf16._runtime.version import __version__

# In a checkout, the sources shadow the installed package. Its extension must still be found.
__path__ = _pkgutil.extend_path(__path__, __name__)

__all__ = [
    "Prequantized",
    "Quantized",
    "Recipe",
    "__version__",
    "all_gather",
    "autocast",
    "bf16_gemm",
    "capabilities",
    "cast_params",
    "clip_by_global_norm",
    "config",
    "dequantize",
    "dot_general",
    "einsum",
    "explain",
    "fp8_gemm",
    "global_norm",
    "load_checkpoint",
    "matmul",
    "pmean",
    "prequantize",
    "psum",
    "psum_scatter",
    "quantize",
    "ragged_dot",
    "save_checkpoint",
    "saveable",
    "split",
    "split_across",
    "swiglu",
    "with_master_weights",
]
