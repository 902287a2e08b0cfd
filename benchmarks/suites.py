"""Every suite by its name. Each yields cases."""

from collections.abc import Callable, Iterator

import bandwidth
import experts
import gemms
import layers
import models
import moe
import sharded
import steps
import whole_decoding
import whole_model
from case import Case, Sizes

SUITES: dict[str, Callable[[Sizes], Iterator[Case]]] = {
    "whole_model": whole_model.whole_model,
    "whole_model_adamw": whole_model.with_adamw,
    "whole_decoding": whole_decoding.cases,
    "head": whole_model.head,
    "large_gemm": gemms.large,
    "small_gemm": gemms.small,
    "gradient_gemm": gemms.gradient,
    "auto": gemms.auto,
    "epilogues": gemms.epilogues,
    "decoding": gemms.decoding,
    "cublaslt_call": gemms.cublaslt_call,
    "quantize": bandwidth.quantize,
    "split": bandwidth.split,
    "matmul": layers.matmul,
    "narrow_matmul": layers.narrow_matmul,
    "grouped_gemm": experts.gemm,
    "experts": experts.layer,
    "expert_decoding": experts.decoding,
    "moe": moe.layer,
    "moe_decoding": moe.decoding,
    "bf16_gemm": layers.bf16_gemm,
    "autocast": models.bf16_training,
    "fp8_autocast": models.fp8_training,
    "fp8_decoding": models.decoding,
    "block": steps.block,
    "bf16_block": steps.block_with_bf16_weights,
    "monitor": steps.monitored,
    "step": steps.step,
    "microbatches": steps.microbatches,
    "adamw": bandwidth.adamw,
    "clipping": bandwidth.clipping,
    "collectives": sharded.collectives,
    "sharded_step": sharded.step,
}
