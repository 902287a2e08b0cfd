"""Low-precision training and inference for JAX on NVIDIA Hopper."""

import pkgutil as _pkgutil

from jaxbf16 import _exporting, _pickling
from jaxbf16._autocast.autocast import autocast
from jaxbf16._autocast.explain import explain
from jaxbf16._checkpoint.load import load_checkpoint
from jaxbf16._checkpoint.save import save_checkpoint
from jaxbf16._core.quantized import Quantized
from jaxbf16._distributed.collectives import all_gather, pmean, psum, psum_scatter
from jaxbf16._distributed.split_across import split_across
from jaxbf16._layers.cross_entropy.layer import linear_cross_entropy
from jaxbf16._layers.dot_general import dot_general
from jaxbf16._layers.einsum import einsum
from jaxbf16._layers.layer import saveable
from jaxbf16._layers.matmul import matmul
from jaxbf16._layers.matmuls import matmuls
from jaxbf16._layers.moe.layer import moe
from jaxbf16._layers.ragged_dot import ragged_dot
from jaxbf16._layers.recipe import Recipe
from jaxbf16._layers.swiglu import swiglu
from jaxbf16._layers.weights import Prequantized, prequantize
from jaxbf16._monitor.health import Health
from jaxbf16._monitor.monitor import monitor
from jaxbf16._ops.dequantize import dequantize
from jaxbf16._ops.gemm.bf16 import bf16_gemm
from jaxbf16._ops.gemm.fp8 import fp8_gemm
from jaxbf16._ops.quantize import quantize
from jaxbf16._ops.split import split
from jaxbf16._optim.accumulation.loop import accumulate_gradients
from jaxbf16._optim.adamw import adamw
from jaxbf16._optim.cast_params import cast_params
from jaxbf16._optim.clipping import clip_by_global_norm, global_norm
from jaxbf16._optim.master_weights import MasterWeightsState, with_master_weights
from jaxbf16._runtime.backends import Backend
from jaxbf16._runtime.capabilities import Capabilities, capabilities
from jaxbf16._runtime.config import config
from jaxbf16._runtime.version import __version__

# In a checkout, the sources shadow the installed package. Its extension must still be found.
__path__ = _pkgutil.extend_path(__path__, __name__)

__all__ = [
    "Backend",
    "Capabilities",
    "Health",
    "Prequantized",
    "Quantized",
    "Recipe",
    "__version__",
    "accumulate_gradients",
    "adamw",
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
    "linear_cross_entropy",
    "load_checkpoint",
    "matmul",
    "matmuls",
    "moe",
    "monitor",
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

# The optimizer's state is no part of the API, but users store it.
_pickling.publish([*(globals()[name] for name in __all__), MasterWeightsState])
_exporting.register_pytrees()
