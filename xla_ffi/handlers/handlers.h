// Declares the handlers of the custom-call targets. Each is defined in this folder, in three steps:
// it validates its buffers, launches its kernels, and is bound to its operands and attributes.
#pragma once

#include <cuda_runtime_api.h>

#include "xla/ffi/api/ffi.h"

XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16Bf16Gemm);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16FewTokensMatmuls);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16FewTokensSwiglu);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16Fp8GemmCublaslt);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16Fp8GemmCuda);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16Fp8GemmCudaInvariant);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16Fp8GemmQuantizing);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16Fp8GemmQuantizingInvariant);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16Fp8GemmIntoStack);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16GroupedGemm);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16GroupedQuantize);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16Measure);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16MoeCombine);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16MoeFewTokens);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16MoeFewTokensInvariant);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16MoeGradientGemm);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16MoeRequantize);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16MoeSort);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16MoeSummedGemm);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16MoeSwigluGemm);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16MoeWgradGemm);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16Quantize);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16QuantizeSoftmax);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16QuantizeSwiglu);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16SoftmaxGemm);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16Split);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16SummedGemm);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16SwigluGemm);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16SwigluGradientGemm);

// Handlers neither allocate nor wait for the device, so XLA may capture each in a CUDA graph.
#define DEFINE_HANDLER(symbol, function, binding) \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(symbol, function, binding, {xla::ffi::Traits::kCmdBufferCompatible})

namespace jaxbf16 {

// Binds the first two parameters of every handler.
inline auto BindStreamAndDevice() {
  namespace ffi = xla::ffi;
  return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>().Ctx<ffi::DeviceOrdinal>();
}

}  // namespace jaxbf16
