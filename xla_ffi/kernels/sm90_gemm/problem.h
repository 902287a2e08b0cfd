// What the kernel is asked to compute.
#pragma once

#include <cstdint>

#include "kernels/common/groups.h"

namespace jaxbf16::gemm {

enum class Type : int32_t { kE4M3, kE5M2, kBf16, kF16, kF32 };

__host__ __device__ constexpr int BytesOf(Type type) {
  return type == Type::kF32 ? 4 : type == Type::kBf16 || type == Type::kF16 ? 2 : 1;
}

// Row-major [batch, rows, K]. Scales of 1x128 blocks are column-major, those of tiles row-major.
struct Operand {
  const void* values;
  Type type;
  const float* scales;
  Blocking blocking;
};

// Row-major [batch, M, K], for the kernel to quantize in 1x128 blocks.
struct Unquantized {
  const void* values = nullptr;
  Type type;
  bool power_of_two;
};

// Row-major [batch, M, N]: gelu(product + bias + addend), rounded once.
struct Result {
  void* values;
  const void* bias = nullptr;    // [N]
  const void* addend = nullptr;  // Like `values`, which it may be.
  Type type, bias_type;
  bool gelu = false;
};

// Which axis a batch of `Groups` divides.
enum class Ragged : int32_t {
  kNo,
  kRows,   // a and the result have no batch. Each row meets the b of its group.
  kDepth,  // a and b have no batch. Each result sums over the pieces of its group.
};

// out = a @ b.mT. K is a multiple of 16, so that rows are aligned for the copy engine.
struct Problem {
  int32_t batch, m, n, k;
  Operand a, b;
  Result out;
  Unquantized wide_a;  // If given, it stands for a's values and scales.
  // The stream's last kernel is writing a, and lets this one start early. All else is ready.
  bool a_is_late = false;
  Ragged ragged = Ragged::kNo;
  Groups groups;  // The stream's last kernel is writing this table.
};

}  // namespace jaxbf16::gemm
