// Makes the operand of a weight's gradient from tokens that are already in FP8.
//
// The bytes are those that `quantize` would give for the gathered tokens, dequantized to bf16.
#include "kernels/experts/experts.h"
#include "kernels/quantize/tile.cuh"

namespace jaxbf16::experts {
namespace {

using quantize::kFragment;
using Bf16Vec = fp8::Vec8<__nv_bfloat162>;

constexpr uint32_t kTilesPerCta = 4, kCtasPerSm = 3;

template <typename Pair>
__device__ auto Element(const fp8::Vec8<Pair>& vec, int i) {
  return i % 2 ? vec.pairs[i / 2].y : vec.pairs[i / 2].x;
}

// Like `dequantize`, this saturates.
template <__nv_fp8_interpretation_t kFormat>
__device__ Bf16Vec Decode(uint2 bytes, float scale) {
  Bf16Vec vec;
#pragma unroll
  for (int i = 0; i < kFragment / 2; ++i) {
    const uint16_t two = (i < 2 ? bytes.x : bytes.y) >> 16 * (i % 2);
    const float2 pair = __half22float2(__nv_cvt_fp8x2_to_halfraw2(two, kFormat));
    asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;"
        : "=r"(reinterpret_cast<uint32_t&>(vec.pairs[i]))
        : "f"(pair.y * scale), "f"(pair.x * scale));
  }
  return vec;
}

// A CTA has several tiles side by side, and loads each while it quantizes the one before. The grid
// goes down all the rows before it moves across, so the tokens' columns stay in L2.
template <__nv_fp8_interpretation_t kFormat>
__global__ void __launch_bounds__(quantize::kThreads, kCtasPerSm)
    RequantizeKernel(quantize::Problem p, quantize::Grid grid, QuantizedTokens from) {
  __shared__ quantize::SharedStorage smem[2];
  const uint32_t top = blockIdx.x % grid.row_tiles * kBlock;
  const uint32_t first = blockIdx.x / grid.row_tiles * kTilesPerCta;
  const uint32_t end = min(first + kTilesPerCta, grid.column_tiles);
  const quantize::Tile origin(p, grid, top, 0, threadIdx.x);
  if (from.token_of_row[top] < 0) return;

  using Tokens = fp8::Vec8<int2>;
  using Scales = fp8::Vec8<float2>;
  const uint32_t row = top + origin.fragment_row();
  uint2 bytes[kFragment];
  Scales scales;
  const auto load = [&](uint32_t column_tile) {
    const uint8_t* values = from.values + column_tile * kBlock + origin.fragment_column();
    const Tokens tokens = fp8::Load(reinterpret_cast<const Tokens*>(from.token_of_row + row));
    scales = fp8::Load(reinterpret_cast<const Scales*>(from.scales + column_tile * p.rows + row));
#pragma unroll
    for (int i = 0; i < kFragment; ++i) {
      const int token = Element(tokens, i);
      const auto* own = values + uint64_t{uint32_t(token)} * uint32_t(p.columns);
      bytes[i] = token < 0 ? uint2{} : __ldg(reinterpret_cast<const uint2*>(own));
    }
  };

  p.row_major = {};  // This keeps that layout's code out of the kernel.
  load(first);
#pragma unroll 1
  for (uint32_t column_tile = first; column_tile < end; ++column_tile) {
    Bf16Vec fragment[kFragment];
#pragma unroll
    for (int i = 0; i < kFragment; ++i) fragment[i] = Decode<kFormat>(bytes[i], Element(scales, i));
    if (column_tile + 1 < end) load(column_tile + 1);
    const quantize::Tile tile(p, grid, top, column_tile * kBlock, threadIdx.x);
    quantize::QuantizeTile<kFormat>(p, tile, fragment, smem[column_tile % 2]);
  }
}

}  // namespace

cudaError_t LaunchRequantize(const quantize::Problem& problem, quantize::Grid grid,
                             QuantizedTokens tokens, bool e5m2, cudaStream_t stream) {
  const auto kernel = e5m2 ? RequantizeKernel<__NV_E5M2> : RequantizeKernel<__NV_E4M3>;
  const uint32_t ctas = grid.row_tiles * CeilDiv(grid.column_tiles, kTilesPerCta);
  kernel<<<ctas, quantize::kThreads, 0, stream>>>(problem, grid, tokens);
  return cudaGetLastError();
}

}  // namespace jaxbf16::experts
