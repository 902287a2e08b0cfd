// What follows the product, for a patch of the result: bias, addend, activation and rounding.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/sm90_gemm/problem.h"

namespace jaxbf16::gemm {

template <typename T, int kCount>
struct alignas(kCount * sizeof(T)) Vector {
  T of[kCount];
};

// Calls `use` with a pointer of the C++ type that `type` names.
template <typename Use>
__device__ void WithType(Type type, const void* data, Use use) {
  void* bytes = const_cast<void*>(data);
  if (type == Type::kBf16) {
    use(static_cast<__nv_bfloat16*>(bytes));
  } else if (type == Type::kF16) {
    use(static_cast<__half*>(bytes));
  } else {
    use(static_cast<float*>(bytes));
  }
}

// The tanh form, as x * sigmoid(2u). The hardware's tanh is too coarse for a float32 result.
__device__ inline float Gelu(float x) {
  const float u = x * fmaf(x * x, 0.044715f * 0.7978845608f, 0.7978845608f);
  return __fdividef(x, 1 + __expf(-2 * u));
}

inline constexpr int kFinishedAtOnce = 16;  // By one thread, so that their loads overlap.

// Takes kWidth columns from `column` on, in every kWidth-th row from `row` on. kWidth divides n.
template <int kWidth>
__device__ void Finish(const Result& out, int m, int n, int batch, int row, int column,
                       Vector<float, kWidth> (&sums)[kFinishedAtOnce / kWidth]) {
  if (column >= n) return;
  const int64_t first = (int64_t{batch} * m + row) * n + column;
  const auto vector_at = [](auto* address) {
    return reinterpret_cast<Vector<std::remove_pointer_t<decltype(address)>, kWidth>*>(address);
  };
  // `visit` gets each row's sums, whether the result has that row, and where it starts there.
  const auto for_rows = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kFinishedAtOnce / kWidth; ++i) {
      visit(sums[i].of, row + i * kWidth < m, first + int64_t{i * kWidth} * n);
    }
  };
  const auto add = [](float* to, const auto& terms) {
#pragma unroll
    for (int j = 0; j < kWidth; ++j) to[j] += float(terms.of[j]);
  };

  if (out.bias) {
    WithType(out.bias_type, out.bias, [&](auto* bias) {
      const auto terms = *vector_at(bias + column);
      for_rows([&](float* sum, bool, int64_t) { add(sum, terms); });
    });
  }
  if (out.addend) {
    WithType(out.type, out.addend, [&](auto* addend) {
      using Terms = std::remove_pointer_t<decltype(vector_at(addend))>;
      for_rows([&](float* sum, bool inside, int64_t at) {
        add(sum, inside ? Terms(*vector_at(addend + at)) : Terms{});
      });
    });
  }
  if (out.gelu) {
    for_rows([](float* sum, bool, int64_t) {
#pragma unroll
      for (int j = 0; j < kWidth; ++j) sum[j] = Gelu(sum[j]);
    });
  }
  WithType(out.type, out.values, [&](auto* values) {
    for_rows([&](const float* sum, bool inside, int64_t at) {
      std::remove_pointer_t<decltype(vector_at(values))> rounded;
#pragma unroll
      for (int j = 0; j < kWidth; ++j) rounded.of[j] = sum[j];
      if (inside) *vector_at(values + at) = rounded;
    });
  });
}

}  // namespace jaxbf16::gemm
