// Bias, addend, GELU and rounding for `StoreMode::kFused`, which serves any tile and any result.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/common/activations.cuh"
#include "kernels/sm90_gemm/problem.h"

namespace jaxbf16::gemm {

template <typename T, int kCount>
struct alignas(kCount * sizeof(T)) Vector {
  T elements[kCount];
};

// Calls `use` with `data` as a pointer to the C++ type that `type` names.
template <typename Use>
__device__ void DispatchType(DType type, const void* data, Use use) {
  void* bytes = const_cast<void*>(data);
  if (type == DType::kBf16) {
    use(static_cast<__nv_bfloat16*>(bytes));
  } else if (type == DType::kF16) {
    use(static_cast<__half*>(bytes));
  } else {
    use(static_cast<float*>(bytes));
  }
}

// A thread takes this many elements at once, so that their loads overlap.
inline constexpr int kFusedPerThread = 16;

// `acc` has kWidth columns from `column` on, in every kWidth-th row from `row` on. kWidth must
// divide n.
template <int kWidth>
__device__ void ApplyFusionAndStore(const Output& out, int m, int n, int batch, int row, int column,
                                    Vector<float, kWidth> (&acc)[kFusedPerThread / kWidth]) {
  if (column >= n) return;
  const int64_t first = (int64_t{batch} * m + row) * n + column;
  const auto vector_at = [](auto* address) {
    return reinterpret_cast<Vector<std::remove_pointer_t<decltype(address)>, kWidth>*>(address);
  };
  // `visit` gets a row's accumulators, whether the row is in bounds, and its offset in the result.
  const auto for_rows = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kFusedPerThread / kWidth; ++i) {
      visit(acc[i].elements, row + i * kWidth < m, first + int64_t{i * kWidth} * n);
    }
  };
  const auto add = [](float* to, const auto& terms) {
#pragma unroll
    for (int j = 0; j < kWidth; ++j) to[j] += float(terms.elements[j]);
  };

  // Each operation works in float32.
  if (out.bias) {
    DispatchType(out.bias_type, out.bias, [&](auto* bias) {
      const auto terms = *vector_at(bias + column);
      for_rows([&](float* row_acc, bool, int64_t) { add(row_acc, terms); });
    });
  }
  if (out.addend) {
    DispatchType(out.type, out.addend, [&](auto* addend) {
      using Terms = std::remove_pointer_t<decltype(vector_at(addend))>;
      for_rows([&](float* row_acc, bool in_bounds, int64_t offset) {
        add(row_acc, in_bounds ? Terms(*vector_at(addend + offset)) : Terms{});
      });
    });
  }
  if (out.gelu) {
    for_rows([](float* row_acc, bool, int64_t) {
#pragma unroll
      for (int j = 0; j < kWidth; ++j) row_acc[j] = Gelu(row_acc[j]);
    });
  }

  // Round once, and store.
  DispatchType(out.type, out.values, [&](auto* values) {
    for_rows([&](const float* row_acc, bool in_bounds, int64_t offset) {
      std::remove_pointer_t<decltype(vector_at(values))> rounded;
#pragma unroll
      for (int j = 0; j < kWidth; ++j) rounded.elements[j] = row_acc[j];
      if (in_bounds) *vector_at(values + offset) = rounded;
    });
  });
}

}  // namespace jaxbf16::gemm
