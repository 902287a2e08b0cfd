// The custom-call targets. Each is defined in the source file of its name.
#pragma once

#include <cuda_runtime_api.h>

#include "xla/ffi/api/ffi.h"

XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16Bf16Gemm);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16Fp8GemmCublaslt);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16Fp8GemmCuda);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16Fp8GemmQuantizing);  // In fp8_gemm_cuda.cc.
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16Quantize);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16QuantizeSwiglu);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16RaggedGemm);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16RaggedQuantize);
XLA_FFI_DECLARE_HANDLER_SYMBOL(Jaxbf16Split);

// Handlers neither allocate nor wait for the device, so XLA may capture each in a CUDA graph.
#define DEFINE_HANDLER(symbol, function, binding) \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(symbol, function, binding, {xla::ffi::Traits::kCmdBufferCompatible})

namespace jaxbf16 {

// The first two parameters of every handler.
inline auto BindStreamAndDevice() {
  namespace ffi = xla::ffi;
  return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>().Ctx<ffi::DeviceOrdinal>();
}

}  // namespace jaxbf16
