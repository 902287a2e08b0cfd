// The Python module: it hands out the handlers, and says what they were built with and have
// planned.
#include <cublasLt.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/vector.h>

#include "cublaslt.h"
#include "handlers.h"

namespace nb = nanobind;

NB_MODULE(_native, module) {
  module.attr("jaxlib_version") = JAXLIB_VERSION;
  module.def("cublaslt_version", [] { return cublasLtGetVersion(); });
  module.def("cached_plans", jaxbf16::cublaslt::CachedPlans);
  module.def("handlers", [] {
    const auto capsule = [](XLA_FFI_Handler* handler) {
      return nb::capsule(reinterpret_cast<void*>(handler));
    };
    nb::dict handlers;
    handlers["jaxbf16_bf16_gemm"] = capsule(Jaxbf16Bf16Gemm);
    handlers["jaxbf16_fp8_gemm"] = capsule(Jaxbf16Fp8Gemm);
    handlers["jaxbf16_quantize"] = capsule(Jaxbf16Quantize);
    handlers["jaxbf16_split"] = capsule(Jaxbf16Split);
    return handlers;
  });
}
