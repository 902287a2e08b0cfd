// The kernels that quantize a SwiGLU's product, or its two gradients, without storing them in bf16.
#include "kernels/quantize/swiglu.cuh"

namespace jaxbf16::quantize {
namespace {

using Pair = __nv_bfloat162;

// Few CTAs fit on an SM, and memory would idle while they compute. So each CTA prefetches into L2
// the tile of one that starts a little later.
__device__ void PrefetchLaterTile(const Problem& p, Grid grid,
                                  std::initializer_list<const void*> arrays) {
  constexpr uint32_t kAhead = 100;  // In CTAs. Much further ahead, it costs more than it saves.
  const uint32_t later = blockIdx.x + kAhead, row_tile = later / grid.column_tiles;
  const int64_t row = row_tile % grid.row_tiles * int64_t{kBlock} + threadIdx.x / 2;
  const int64_t column = later % grid.column_tiles * int64_t{kBlock} + threadIdx.x % 2 * kBlock / 2;
  if (later >= grid.ctas || row >= p.rows || column >= p.columns) return;
  const int64_t offset = (row_tile / grid.row_tiles * p.rows + row) * p.columns + column;
#pragma unroll
  for (const void* array : arrays) {
    asm volatile(
        "prefetch.global.L2 [%0];" ::"l"(static_cast<const __nv_bfloat16*>(array) + offset));
  }
}

template <__nv_fp8_interpretation_t kFormat>
__global__ void __launch_bounds__(kThreads, 3)
    SwigluKernel(const Problem p, const void* x_up, Grid grid) {
  __shared__ SharedStorage smem;
  const Tile tile(p, grid);
  Bf16Row h[kFragment];
  const auto multiply = [&](int i, const Bf16Row& gate, const Bf16Row& up) {
#pragma unroll
    for (int j = 0; j < kVecSize / 2; ++j) h[i].pairs[j] = Swiglu(gate.pairs[j], up.pairs[j]);
  };
  tile.Load<Pair>(p, multiply, p.x, x_up);
  PrefetchLaterTile(p, grid, {p.x, x_up});
  QuantizeTile<kFormat>(p, tile, h, smem);
}

template <__nv_fp8_interpretation_t kFormat, __nv_fp8_interpretation_t kProductFormat>
__global__ void __launch_bounds__(kThreads, 2)
    SwigluGradientsKernel(SwigluGradients p, const void* dh, Grid grid) {
  // The terms take turns with two buffers, because `QuantizeTile` does not end with a barrier.
  __shared__ SharedStorage smem[2];
  const Tile tile(p.of_gate, grid);
  SwigluFragments fragments;
  const auto differentiate = [&](int i, const auto&... rows) {
    fragments.Differentiate(i, rows...);
  };
  tile.Load<Pair>(p.of_gate, differentiate, p.of_gate.x, p.of_up.x, dh);
  PrefetchLaterTile(p.of_gate, grid, {p.of_gate.x, p.of_up.x, dh});

  // The product goes first, and is known to have one layout, or its registers would spill.
  p.of_product.row_major = {};
  if (p.of_product.column_major.blocking != Blocking::kNone) {
    QuantizeTile<kProductFormat>(p.of_product, tile, fragments.h, smem[1]);
  }
  QuantizeTile<kFormat>(p.of_gate, tile, fragments.d_gate, smem[0]);
  QuantizeTile<kFormat>(p.of_up, tile, fragments.d_up, smem[1]);
}

template <__nv_fp8_interpretation_t kFormat>
auto GradientsKernelFor(bool product_in_e5m2) {
  return product_in_e5m2 ? SwigluGradientsKernel<kFormat, __NV_E5M2>
                         : SwigluGradientsKernel<kFormat, __NV_E4M3>;
}

}  // namespace

cudaError_t LaunchSwiglu(const Problem& problem, const void* up, Grid grid, bool e5m2,
                         cudaStream_t stream) {
  const auto kernel = e5m2 ? SwigluKernel<__NV_E5M2> : SwigluKernel<__NV_E4M3>;
  if (grid.ctas) kernel<<<grid.ctas, kThreads, 0, stream>>>(problem, up, grid);
  return cudaGetLastError();
}

cudaError_t LaunchSwigluGradients(const SwigluGradients& problems, const void* dh, Grid grid,
                                  bool e5m2, bool product_in_e5m2, cudaStream_t stream) {
  const auto kernel = e5m2 ? GradientsKernelFor<__NV_E5M2>(product_in_e5m2)
                           : GradientsKernelFor<__NV_E4M3>(product_in_e5m2);
  if (grid.ctas) kernel<<<grid.ctas, kThreads, 0, stream>>>(problems, dh, grid);
  return cudaGetLastError();
}

}  // namespace jaxbf16::quantize
