// The custom-call targets. Each is defined in the source file of its name.
#pragma once

#include "xla/ffi/api/api.h"

XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16Bf16Gemm);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16Fp8Gemm);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16Quantize);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16Split);
