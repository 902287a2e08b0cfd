// The kernel that quantizes the gradient of a cross-entropy's logits, without storing it in bf16.
#include "kernels/common/activations.cuh"
#include "kernels/quantize/quantize.h"
#include "kernels/quantize/tile.cuh"

namespace jaxbf16::quantize {
namespace {

template <__nv_fp8_interpretation_t kFormat>
__global__ void __launch_bounds__(kThreads, 4)
    SoftmaxGradientKernel(const Problem p, const SoftmaxGradient gradient, Grid grid) {
  using Pair = __nv_bfloat162;
  __shared__ SharedStorage smem;
  __shared__ float factors[kBlock], at_labels[kBlock];
  __shared__ uint32_t label_columns[kBlock];
  const Tile tile(p, grid);
  Vec8<Pair> fragment[kFragment];
  tile.Load<Pair>(p, [&](int i, const Vec8<Pair>& row) { fragment[i] = row; }, p.x);

  // One thread fetches what each row of the tile needs. A label outside the tile matches no column.
  if (threadIdx.x < kBlock) {
    const int64_t row = tile.top + threadIdx.x;
    const bool exists = row < p.rows;
    factors[threadIdx.x] = exists ? gradient.factors[tile.column_tile * p.rows + row] : 0;
    at_labels[threadIdx.x] = exists ? gradient.at_labels[row] : 0;
    const int32_t label = exists ? gradient.labels[row] : -1;
    label_columns[threadIdx.x] =
        label >= 0 && label < p.columns ? label - tile.column_tile * kBlock : ~0u;
  }
  __syncthreads();

  const int top = tile.fragment_row();
  const uint32_t left = tile.fragment_column();
#pragma unroll
  for (int i = 0; i < kFragment; ++i) {
    Pair(&pairs)[kVecSize / 2] = fragment[i].pairs;
    const float factor = factors[top + i];
#pragma unroll
    for (Pair& pair : pairs) pair = RoundToBf16(Widen(pair).x * factor, Widen(pair).y * factor);
    if (const uint32_t column = label_columns[top + i] - left; column < kFragment) {
      const __nv_bfloat16 value = __float2bfloat16_rn(at_labels[top + i]);
#pragma unroll
      for (uint32_t j = 0; j < kVecSize / 2; ++j) {
        pairs[j] = {column == 2 * j ? value : pairs[j].x, column == 2 * j + 1 ? value : pairs[j].y};
      }
    }
  }
  QuantizeTile<kFormat>(p, tile, fragment, smem);
}

}  // namespace

cudaError_t LaunchSoftmaxGradient(const Problem& problem, const SoftmaxGradient& gradient,
                                  Grid grid, bool e5m2, cudaStream_t stream) {
  const auto kernel = e5m2 ? SoftmaxGradientKernel<__NV_E5M2> : SoftmaxGradientKernel<__NV_E4M3>;
  if (grid.ctas) kernel<<<grid.ctas, kThreads, 0, stream>>>(problem, gradient, grid);
  return cudaGetLastError();
}

}  // namespace jaxbf16::quantize
