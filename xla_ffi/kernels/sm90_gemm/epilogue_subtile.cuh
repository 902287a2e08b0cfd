// How a warpgroup's sums lie in shared memory on their way out.
//
// Sums leave in squares of 64x64, laid out as the result is, in swizzled panels of 64 rows of 128
// bytes: one panel in 16 bits, or two in float32.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/sm90_gemm/pipeline.cuh"
#include "kernels/sm90_gemm/tile_scheduler.cuh"

namespace jaxbf16::gemm {

template <typename C>
struct Squares {
  static constexpr int kWidth = std::min(C::kColumns, kSlab);
  static constexpr int kCount = C::kColumns / kWidth;
  static constexpr int kSums = kWidth / 2;  // Of one square, in each thread.

  // Where one of a warpgroup's panels starts in the result: x is the column, and y the row.
  __device__ static int2 Corner(const Tile& tile, int warpgroup, int panel, bool in_floats,
                                bool transposed) {
    const int square = panel >> in_floats, half = (panel & in_floats) * kSlab / 2;
    const int row = tile.row + warpgroup * kSlab, column = tile.column + square * kWidth;
    return transposed ? int2{row + half, column} : int2{column + half, row};
  }

  template <bool kTransposed, bool kBf16>
  __device__ static void StageHalves(const float* sums, uint8_t* panel) {
    const uint32_t thread = FreshIndexInWarpgroup(), lane = thread % kWarp, warp = thread / kWarp;
#pragma unroll
    for (int i = 0; i < kWidth / 16; ++i) {
      uint32_t pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 pair = {sums[8 * i + 2 * j], sums[8 * i + 2 * j + 1]};
        const auto store = [&](auto rounded) { memcpy(&pairs[j], &rounded, sizeof rounded); };
        kBf16 ? store(__float22bfloat162_rn(pair)) : store(__float22half2_rn(pair));
      }
      const uint32_t offset =
          kTransposed ? 16 * i * 128 + Swizzled(lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2)
                      : Swizzled(16 * warp + lane % 16, 2 * i + lane / 16);
      StoreMatrices<kTransposed>(SharedAddress(panel) + offset, pairs);
    }
  }

  // One at a time: a store of two would tie the sums to neighbouring registers all along, and then
  // each promotion would read two operands from one bank.
  template <bool kTransposed>
  __device__ static void StageFloats(const float* sums, uint8_t* panels) {
    const uint32_t thread = FreshIndexInWarpgroup(), lane = thread % kWarp, warp = thread / kWarp;
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const uint32_t eighth = i / 4, lower = i / 2 % 2, second = i % 2;
      const uint32_t offset =
          kTransposed ? warp / 2 * kPanelBytes + 8 * eighth * 128 + lane / 4 % 4 * 4 +
                            Swizzled(lane % 4 * 2 + second, warp % 2 * 4 + 2 * lower + lane / 16)
                      : eighth / 4 * kPanelBytes + (16 * warp + 8 * lower) * 128 + lane % 2 * 8 +
                            second * 4 + Swizzled(lane / 4, eighth % 4 * 2 + lane / 2 % 2);
      *reinterpret_cast<volatile float*>(panels + offset) = sums[i];
    }
  }
};

}  // namespace jaxbf16::gemm
