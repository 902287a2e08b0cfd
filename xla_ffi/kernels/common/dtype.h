// The element types that the kernels read and write.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace jaxbf16 {

enum class DType : int32_t { kE4M3, kE5M2, kBf16, kF16, kF32 };

__host__ __device__ constexpr int BytesOf(DType type) {
  return type == DType::kF32 ? 4 : type == DType::kBf16 || type == DType::kF16 ? 2 : 1;
}

}  // namespace jaxbf16
