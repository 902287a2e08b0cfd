// The kernel of `quantize`, which loads a tile and quantizes it as it is.
#include "kernels/quantize/quantize.h"
#include "kernels/quantize/tile.cuh"

namespace jaxbf16::quantize {
namespace {

// Four CTAs on an SM keep enough loads in flight while some of them compute. A float32 fragment
// takes twice the registers, so only two fit.
template <typename Pair, __nv_fp8_interpretation_t kFormat>
__global__ void __launch_bounds__(kThreads, sizeof(Pair) == 4 ? 4 : 2)
    QuantizeKernel(const Problem p, Grid grid) {
  __shared__ SharedStorage smem;
  if (p.launch_dependents) cudaTriggerProgrammaticLaunchCompletion();
  const Tile tile(p, grid);
  Vec8<Pair> fragment[kFragment];
  tile.Load<Pair>(p, [&](int i, const Vec8<Pair>& row) { fragment[i] = row; }, p.x);
  QuantizeTile<kFormat>(p, tile, fragment, smem);
}

template <__nv_fp8_interpretation_t kFormat>
auto KernelFor(DType type) {
  if (type == DType::kBf16) return QuantizeKernel<__nv_bfloat162, kFormat>;
  if (type == DType::kF16) return QuantizeKernel<__half2, kFormat>;
  return QuantizeKernel<float2, kFormat>;
}

}  // namespace

cudaError_t Launch(const Problem& problem, Grid grid, DType type, bool e5m2, cudaStream_t stream) {
  const auto kernel = e5m2 ? KernelFor<__NV_E5M2>(type) : KernelFor<__NV_E4M3>(type);
  if (grid.ctas) kernel<<<grid.ctas, kThreads, 0, stream>>>(problem, grid);
  return cudaGetLastError();
}

}  // namespace jaxbf16::quantize
