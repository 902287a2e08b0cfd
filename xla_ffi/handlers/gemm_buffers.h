// XLA's buffers, in the terms of the kernel in gemm/.
#pragma once

#include "handlers/checks.h"
#include "kernels/sm90_gemm/problem.h"

namespace jaxbf16 {

inline gemm::Type TypeOf(ffi::DataType type) {
  switch (type) {
    case ffi::F8E4M3FN:
      return gemm::Type::kE4M3;
    case ffi::F8E5M2:
      return gemm::Type::kE5M2;
    case ffi::BF16:
      return gemm::Type::kBf16;
    case ffi::F16:
      return gemm::Type::kF16;
    default:
      return gemm::Type::kF32;
  }
}

inline gemm::Operand OperandOf(ffi::AnyBuffer values, ffi::AnyBuffer scales, Blocking blocking) {
  return {values.untyped_data(), TypeOf(values.element_type()), scales.typed_data<float>(),
          blocking};
}

}  // namespace jaxbf16
