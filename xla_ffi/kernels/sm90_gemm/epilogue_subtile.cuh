// The layout of a consumer warpgroup's epilogue subtiles in smem.
//
// A subtile is one TMA box of the result: 64 rows of 128 bytes, with the 128-byte swizzle. The
// accumulators are written in chunks of 64 columns, transposed if A and B were swapped. A chunk
// fills one subtile in a 16-bit type, or two in float32.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/sm90_gemm/pipeline.cuh"
#include "kernels/sm90_gemm/tile_scheduler.cuh"

namespace jaxbf16::gemm {

template <typename C>
struct SubtileLayout {
  static constexpr int kChunkN = std::min(C::kTileN, kWgmmaM);
  static constexpr int kChunks = C::kTileN / kChunkN;
  static constexpr int kAccPerChunk = kChunkN / 2;  // Each thread has this many.

  // Returns where a subtile starts in the result: x is the column, and y is the row.
  __device__ static int2 Origin(const TileCoord& tile, int warpgroup, int subtile, bool f32,
                                bool transposed) {
    const int chunk = subtile >> f32, half = (subtile & f32) * kWgmmaM / 2;
    const int row = tile.row + warpgroup * kWgmmaM, column = tile.column + chunk * kChunkN;
    return transposed ? int2{row + half, column} : int2{column + half, row};
  }

  // Rounds one chunk to bf16 or f16, and writes it with one stmatrix for every 16 columns.
  template <bool kTransposed, bool kBf16>
  __device__ static void Write16Bit(const float* acc, uint8_t* subtile) {
    const uint32_t thread = RereadThreadInWarpgroup(), lane = thread % kWarp, warp = thread / kWarp;
#pragma unroll
    for (int i = 0; i < kChunkN / 16; ++i) {
      uint32_t pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 pair = {acc[8 * i + 2 * j], acc[8 * i + 2 * j + 1]};
        const auto store = [&](auto rounded) { memcpy(&pairs[j], &rounded, sizeof rounded); };
        kBf16 ? store(__float22bfloat162_rn(pair)) : store(__float22half2_rn(pair));
      }
      const uint32_t offset =
          kTransposed ? 16 * i * 128 + Swizzle128(lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2)
                      : Swizzle128(16 * warp + lane % 16, 2 * i + lane / 16);
      Stmatrix<kTransposed>(SmemAddress(subtile) + offset, pairs);
    }
  }

  // Writes one chunk in float32, a value at a time. A store of two would tie the accumulators to
  // adjacent registers throughout, and every promotion would read two operands from one bank.
  template <bool kTransposed>
  __device__ static void WriteF32(const float* acc, uint8_t* subtiles) {
    const uint32_t thread = RereadThreadInWarpgroup(), lane = thread % kWarp, warp = thread / kWarp;
#pragma unroll
    for (int i = 0; i < kAccPerChunk; ++i) {
      // Accumulator i is in one eighth of the chunk's columns, in the thread's upper or lower row,
      // and is the first or second of two neighbours.
      const uint32_t eighth = i / 4, lower = i / 2 % 2, second = i % 2;
      const uint32_t offset =
          kTransposed ? warp / 2 * kSubtileBytes + 8 * eighth * 128 + lane / 4 % 4 * 4 +
                            Swizzle128(lane % 4 * 2 + second, warp % 2 * 4 + 2 * lower + lane / 16)
                      : eighth / 4 * kSubtileBytes + (16 * warp + 8 * lower) * 128 + lane % 2 * 8 +
                            second * 4 + Swizzle128(lane / 4, eighth % 4 * 2 + lane / 2 % 2);
      *reinterpret_cast<volatile float*>(subtiles + offset) = acc[i];
    }
  }
};

}  // namespace jaxbf16::gemm
