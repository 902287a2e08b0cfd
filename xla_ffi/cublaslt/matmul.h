// One cuBLASLt matmul in row-major terms, with its handle and algorithm cached.
#pragma once

#include <cublasLt.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "handlers/checks.h"

namespace jaxbf16::cublaslt {

struct Operand {
  const void* values;
  cudaDataType type;
  const float* scales;  // Null for none.
  cublasLtMatmulMatrixScale_t scale_mode;
  bool swapped;  // Stored with K as its major axis. Not for FP8.
};

// out[m, n] = gelu(a[m, k] @ b[n, k].T + bias[n] + addend[m, n]), summed in float32.
struct Gemm {
  int64_t m, n, k;
  Operand a, b;
  void* out;
  cudaDataType out_type;
  const void* addend;  // Null for none. It has out's type, and may be `out`.
  const void* bias;    // Null for none.
  cudaDataType bias_type;
  bool gelu;
  int32_t sm_count;   // Zero for all.
  int32_t batch = 1;  // Of dense matrices, one after another. Not for FP8.
  bool bf16_sums;     // Whether the parts of a split K may be added in the result's type.
};

struct Workspace {
  std::byte* data;
  size_t size;
};

// Safe from any thread, and during stream capture. `device` must be the current one.
ffi::Error Run(const Gemm& gemm, Workspace workspace, int device, cudaStream_t stream);

// For each plan: M, N, K, the mask of reduction schemes that it was allowed, and the one it chose.
std::vector<std::array<int64_t, 5>> CachedPlans();

}  // namespace jaxbf16::cublaslt
