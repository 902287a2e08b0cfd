// The geometry of FP8 blocks, shared by the kernels that write them and those that read them.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace jaxbf16 {

inline constexpr int kBlock = 128;

// The GEMM indexes in 32 bits, and the end of a partial last tile must still fit.
inline constexpr int64_t kLongestAxis = INT32_MAX - 1024;

// Says which elements share a scale. jaxbf16/_core/quantized.py has the same numbering.
enum class Blocking : int32_t {
  kNone = 0,
  kRow = 1,     // 1x128
  kColumn = 2,  // 128x1
  kTile = 3,    // 128x128
};

__host__ __device__ constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// These give the shape of a matrix's scales. A partial block has a scale of its own.
__host__ __device__ constexpr int64_t ScaleRows(Blocking blocking, int64_t rows) {
  return blocking == Blocking::kRow ? rows : CeilDiv(rows, kBlock);
}

__host__ __device__ constexpr int64_t ScaleColumns(Blocking blocking, int64_t columns) {
  return blocking == Blocking::kColumn ? columns : CeilDiv(columns, kBlock);
}

}  // namespace jaxbf16
