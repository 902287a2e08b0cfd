// The custom-call targets. Each is defined in the source file of its name.
#pragma once

#include "xla/ffi/api/api.h"

XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16Bf16Gemm);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16Fp8GemmCublaslt);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16Fp8GemmCuda);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16Fp8GemmQuantizing);  // In fp8_gemm_cuda.cc.
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16Quantize);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16QuantizeSwiglu);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16RaggedGemm);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16RaggedQuantize);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16Split);
