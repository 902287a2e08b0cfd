// What follows the product, for a patch of the result: bias, addend, activation and rounding.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "problem.h"

namespace jaxbf16::gemm {

template <typename T>
struct alignas(4 * sizeof(T)) Quad {
  T of[4];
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

inline constexpr int kFinishedRows = 4;  // By one thread at a time, so that their loads overlap.

// Takes four columns from `column` on, in every fourth row from `row` on.
__device__ inline void Finish(const Result& out, int m, int n, int batch, int row, int column,
                              float (&sums)[kFinishedRows][4]) {
  const int last = n - 1 - column;
  if (last < 0) return;
  if (out.bias) {
    WithType(out.bias_type, out.bias, [&](auto* bias) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float term = bias[column + min(j, last)];
#pragma unroll
        for (auto& sum : sums) sum[j] += term;
      }
    });
  }
  const int64_t first = (int64_t{batch} * m + row) * n + column, stride = int64_t{4} * n;
  if (out.addend) {
    WithType(out.type, out.addend, [&](auto* addend) {
#pragma unroll
      for (int i = 0; i < kFinishedRows; ++i) {
#pragma unroll
        for (int j = 0; j < 4; ++j)
          sums[i][j] += row + 4 * i < m && j <= last ? float(addend[first + i * stride + j]) : 0;
      }
    });
  }
  if (out.gelu) {
#pragma unroll
    for (auto& four : sums) {
#pragma unroll
      for (float& sum : four) sum = Gelu(sum);
    }
  }
  WithType(out.type, out.values, [&](auto* values) {
    using T = std::remove_pointer_t<decltype(values)>;
    const auto each_row = [&](auto store) {
#pragma unroll
      for (int i = 0; i < kFinishedRows; ++i) {
        const Quad<T> quad = {T(sums[i][0]), T(sums[i][1]), T(sums[i][2]), T(sums[i][3])};
        if (row + 4 * i < m) store(values + first + i * stride, quad);
      }
    };
    if (n % 4 == 0) {
      each_row([&](T* to, Quad<T> quad) { *reinterpret_cast<Quad<T>*>(to) = quad; });
    } else {
      each_row([&](T* to, Quad<T> quad) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          if (j <= last) to[j] = quad.of[j];
        }
      });
    }
  });
}

}  // namespace jaxbf16::gemm
