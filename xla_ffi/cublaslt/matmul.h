// One cuBLASLt matmul in row-major terms, with its handle and algorithm cached.
#pragma once

#include <cublasLt.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "handlers/errors.h"

namespace jaxbf16::cublaslt {

struct Operand {
  const void* values;
  cudaDataType type;
  const float* scales;  // This is null for an operand without scales.
  cublasLtMatmulMatrixScale_t scale_mode;
  bool swapped;  // The matrix is stored as [K, rows], which FP8 does not allow.
};

// out[m, n] = gelu(a[m, k] @ b[n, k].T + bias[n] + addend[m, n]), accumulated in float32. The bias
// and the addend may be null.
struct Gemm {
  int64_t m, n, k;
  Operand a, b;
  void* out;
  cudaDataType out_type;
  const void* addend;  // It has out's type, and may alias `out`.
  const void* bias;
  cudaDataType bias_type;
  bool gelu;
  int32_t sm_count;     // Zero means all SMs.
  int32_t batch = 1;    // The matrices lie one after another. FP8 allows only one.
  bool bf16_reduction;  // Split-K may reduce in the result's type.
};

struct Workspace {
  std::byte* data;
  size_t size;
};

// Any thread may call this, even during stream capture. `device` must be the current device.
ffi::Error Run(const Gemm& gemm, Workspace workspace, int device, cudaStream_t stream);

// Lists each cached plan's M, N and K, the mask of reduction schemes that it was allowed, and the
// scheme that it chose.
std::vector<std::array<int64_t, 5>> CachedPlans();

}  // namespace jaxbf16::cublaslt
