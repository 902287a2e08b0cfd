// Gathers the rows of operand A from tokens, which TMA cannot do on sm_90.
//
// Lanes copy them with cp.async. One warp cannot issue those as fast as the wgmmas consume them, so
// the producers of A and of B each take half of the rows. As in CUTLASS's cp.async mainloop for
// this GPU, the full barrier alone orders those copies before the wgmmas.
#pragma once

#include "kernels/sm90_gemm/producer.cuh"

namespace jaxbf16::gemm {

// The scales are already in the order of the rows. If they were gathered here, each would take a
// whole cache line, and smem leaves little room for L1.
struct GatherParams {
  const uint8_t* values;
  const int32_t* token_of_row;
  uint32_t k;  // It is a multiple of 128.
};

// Eight lanes copy a row, so an instruction copies four. One load from smem gives a lane the tokens
// of its next four instructions.
inline constexpr int kRowsPerCopy = 4, kRowsPerStep = 16, kRowsPerWarp = 64;

__device__ inline uint32_t TokenIndex(uint32_t row) {
  return row / kRowsPerStep * kRowsPerStep + row % kRowsPerCopy * 4 + row / kRowsPerCopy % 4;
}

// Puts in smem the tokens of one warp's rows.
template <int kFirstRow, typename C>
__device__ void LoadTokens(SharedStorage<C>& smem, const GatherParams& gather,
                           const TileCoord& tile) {
  static_assert(C::kTileM == 2 * kRowsPerWarp);
#pragma unroll
  for (int row = kFirstRow; row < kFirstRow + kRowsPerWarp; row += kWarp) {
    smem.gathered.tokens[TokenIndex(row + Lane())] = gather.token_of_row[tile.row + row + Lane()];
  }
  __syncwarp();
}

// Copies one warp's rows of a stage. A lane's rows alternate between two phases of the swizzle,
// each with its `to`.
template <bool kHasPadding>
__device__ __forceinline__ void CopyRows(const uint32_t (&to)[2], const uint8_t* from, uint32_t k,
                                         uint32_t tokens, int4 next) {
#pragma unroll
  for (int row = 0; row < kRowsPerWarp; row += kRowsPerStep) {
    const int four[] = {next.x, next.y, next.z, next.w};
    if (row + kRowsPerStep < kRowsPerWarp)
      next = SmemAt<int4>(tokens + (row + kRowsPerStep) * sizeof(int));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      CpAsyncVector(to[i % 2] + (row + i / 2 * 8) * kBlock, from + uint64_t{uint32_t(four[i])} * k,
                    kHasPadding ? four[i] : 0);
    }
  }
}

// The producer of A copies the first half of the rows, and the scales of all.
template <typename C, typename Scheduler>
__device__ void GatherFirstHalfOfA(SharedStorage<C>& smem, const Scheduler& scheduler,
                                   const GatherParams& gather, const OperandParams& operand) {
  const uint32_t vector = Lane() % 8, first_row = Lane() / 8;
  const uint32_t tokens = KeepInRegister(SmemAddress(smem.gathered.tokens + TokenIndex(first_row)));
  const uint32_t offset = KeepInRegister(Swizzle128(first_row, vector));

  PipelineState<C> state;
  scheduler.ForEachWorkTile([&](const WorkTile& work) {
    // Padding gets zeros.
    const TileCoord tile = scheduler.CoordOf(work);
    const bool has_padding = WarpUniform(tile.store_end - tile.row < C::kTileM);
    const ScaleLoader<C, true> scale_loader(operand, tile.row);
    LoadTokens<0>(smem, gather, tile);

    const uint8_t* from = gather.values + vector * sizeof(uint4);
    const float* scales = operand.scales;
#pragma unroll 1
    for (int k = work.k_end; k > 0; --k, from += kBlock, scales += operand.k_stride) {
      const int4 first = SmemAt<int4>(tokens);
      WaitBarrier(smem.empty[state.stage], state.phase ^ 1);
      const uint32_t stage = SmemAddress(smem.stages[state.stage].a);
      const uint32_t to[] = {stage + offset, stage + (offset ^ Swizzle128(kRowsPerCopy, 0))};
      has_padding ? CopyRows<true>(to, from, gather.k, tokens, first)
                  : CopyRows<false>(to, from, gather.k, tokens, first);

      // The lanes' arrivals for their scales wait for the rows too. One more stands in for TMA's.
      uint64_t& full = smem.full[state.stage];
      if (ElectOne()) ptx::mbarrier_arrive(&full);
      scale_loader.Commit(scales, smem.scales[state.scale_slot].a, full);
      state.Advance();
    }
    __syncwarp();
  });
  CpAsyncWaitAll();
}

// The producer of B copies the other half. It has few registers to spare, so it computes its
// addresses again for each stage.
template <typename C>
struct SecondHalfOfA {
  SharedStorage<C>& smem;
  const GatherParams& gather;
  const uint8_t* from = nullptr;

  __device__ void StartTile(const TileCoord& tile) {
    __syncwarp();
    LoadTokens<kRowsPerWarp>(smem, gather, tile);
    from = gather.values + Lane() % 8 * sizeof(uint4);
  }

  __device__ void CopyStage(uint32_t index) {
    const uint32_t tokens =
        SmemAddress(smem.gathered.tokens + kRowsPerWarp + TokenIndex(Lane() / 8));
    const uint32_t offset = Swizzle128(Lane() / 8, Lane() % 8);
    const uint32_t stage = SmemAddress(smem.stages[index].a) + kRowsPerWarp * kBlock;
    const uint32_t to[] = {stage + offset, stage + (offset ^ Swizzle128(kRowsPerCopy, 0))};
    CopyRows<true>(to, from, gather.k, tokens, SmemAt<int4>(tokens));
    from += kBlock;
  }
};

}  // namespace jaxbf16::gemm
