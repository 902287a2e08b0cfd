// A producer warp fills the pipeline with one operand: its values by TMA, and its scales by lane.
#pragma once

#include <cuda.h>

#include "kernels/sm90_gemm/producer_scales.cuh"
#include "kernels/sm90_gemm/tile_scheduler.cuh"

namespace jaxbf16::gemm {

// TMA is slow to fill out-of-bounds rows with zeros, so a partial tile has a tensor map whose box
// has just the rows that exist. The stage's other rows stay stale, and their results are dropped.
struct OperandMaps {
  CUtensorMap whole, partial;

  __device__ void Prefetch() const { PrefetchTensorMap(&whole), PrefetchTensorMap(&partial); }
};

// On a full barrier, each lane arrives for its scales, and one more arrival expects TMA's bytes.
inline constexpr uint32_t kArrivalsPerProducer = kWarp + 1;

// What a producer copies beside its own operand. `SecondHalfOfA` is the other kind.
struct NoExtraRows {
  __device__ void StartTile(const TileCoord&) {}
  __device__ void CopyStage(uint32_t) {}
};

// TMA swizzles the values, and pads a partial block of K with zeros. With `multicast`, each CTA of
// the cluster loads half of the rows into the smem of both. The halves of a gated B are its parts.
template <typename C, bool kIsA, typename Scheduler, int kParts, typename ExtraRows = NoExtraRows>
__device__ void LoadOperand(SharedStorage<C>& smem, const Scheduler& scheduler,
                            const OperandMaps (&all_maps)[kParts],
                            const OperandParams (&parts)[kParts], bool multicast,
                            ExtraRows extra_rows = {}) {
  constexpr int kRows = kIsA ? C::kTileM : C::kTileN;
  constexpr bool kGated = C::kGated && !kIsA;
  const int box_rows = multicast ? kRows / 2 : kRows;
  const int box_offset = multicast ? blockIdx.x * box_rows : 0;
  ScaleLoader<C, kIsA>::InitSlots(smem);

  // In a programmatic dependent launch, only the warp whose operand is not ready has to wait.
  if (parts[0].is_pending) cudaGridDependencySynchronize();

  PipelineState<C> state;
  const auto load = [&](const TileCoord& tile, int part, int k_begin, int k_end) {
    // Find the tile's rows and scales. `bytes` counts the halves from both CTAs of a multicast.
    const OperandParams& operand = parts[part];
    const OperandMaps& maps = all_maps[part];
    const bool batched = !Scheduler::kKGrouped && !(Scheduler::kMGrouped && kIsA);
    const int batch = batched ? tile.batch : 0;
    const int first_row = kIsA ? tile.row : tile.column >> kGated;
    const int row_offset = kGated ? 0 : box_offset;
    const uint32_t bytes = max(0, min(operand.rows - first_row, kRows >> kGated)) * kBlock
                           << kGated;
    const int rows_left = operand.rows - first_row - row_offset;
    const CUtensorMap* map = rows_left >= box_rows ? &maps.whole : &maps.partial;
    const float* scales = (kGated ? parts[Lane() % kParts] : operand).scales +
                          batch * operand.batch_stride + int64_t{k_begin} * operand.k_stride;
    ScaleLoader<C, kIsA> scale_loader(operand, first_row);
    extra_rows.StartTile(tile);

#pragma unroll 1
    for (int k = k_begin; k < k_end; ++k, scales += operand.k_stride, state.Advance()) {
      // Wait until the consumers have released the stage.
      uint64_t& full = smem.full[state.stage];
      scale_loader.Fetch(scales, operand, k_end - k);
      WaitBarrier(smem.empty[state.stage], state.phase ^ 1);

      // One lane issues the TMA load.
      if (ElectOne()) {
        auto& stage = smem.stages[state.stage];
        uint8_t* to = (kIsA ? stage.a : stage.b) + box_offset * kBlock;
        const int32_t coords[] = {k * kBlock, first_row + row_offset, batch};
        ArriveExpectTx(full, bytes);
        if (Scheduler::kMGrouped && kGated && (!multicast || tile.own_b)) {
          // No peer CTA has these columns, so this one loads both parts for itself.
          for (int i = 0; i < kParts; ++i) {
            ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global,
                                      stage.b + i * kBlock * kBlock, &all_maps[i].whole, coords,
                                      &full);
          }
        } else if (Scheduler::kMGrouped && multicast && tile.own_b) {
          // The peer CTA has other columns, so this one loads both halves for itself.
          for (int row = first_row; row < min(first_row + kRows, operand.rows); row += box_rows) {
            const int32_t half[] = {k * kBlock, row, batch};
            ptx::cp_async_bulk_tensor(
                ptx::space_cluster, ptx::space_global, stage.b + (row - first_row) * kBlock,
                operand.rows - row >= box_rows ? &maps.whole : &maps.partial, half, &full);
          }
        } else if (rows_left > 0 && multicast) {
          ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, to, map, coords, &full,
                                    uint16_t{0b11});
        } else if (rows_left > 0) {
          ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, to, map, coords, &full);
        }
      }

      // Every lane writes its share of the scales, and arrives on the full barrier once those and
      // any extra rows are there.
      extra_rows.CopyStage(state.stage);
      auto& slot = smem.scales[state.scale_slot];
      scale_loader.Commit(scales, kIsA ? slot.a : slot.b, full);
    }
  };

  scheduler.ForEachWorkTile([&](const WorkTile& work) {
    const TileCoord tile = scheduler.CoordOf(work);
    if constexpr (C::kSummed) {
#pragma unroll 1
      for (int term = 0; term < kParts; ++term) load(tile, term, 0, parts[term].k_blocks);
    } else {
      load(tile, kGated ? blockIdx.x : 0, work.k_begin, work.k_end);
    }
  });
  CpAsyncWaitAll();
}

// A GEMM with a small M takes a few microseconds, and a producer needs most of one to start. So the
// kernel's first instructions prefetch into L2 the start of the CTA's first tile of rhs, and the
// CTA's share of lhs. A wrong guess costs only time.
struct L2Prefetch {
  const uint8_t *lhs, *rhs;
  uint32_t lhs_bytes = 0, rhs_bytes = 0;
  uint32_t row_stride, tile_stride, split_stride;  // These are in bytes of rhs.

  template <uint32_t kRhsRows>
  __device__ void Issue() const {
    constexpr uint32_t kLine = 128, kLinesPerRow = 256 / kRhsRows;
    const uint32_t thread = threadIdx.x;
    if (thread >= kWarpgroup) return;
#pragma unroll
    for (uint32_t line : {thread, thread + kWarpgroup}) {
      const uint32_t in_rhs = blockIdx.y * tile_stride + blockIdx.x * split_stride +
                              line / kLinesPerRow * row_stride + line % kLinesPerRow * kLine;
      if (in_rhs < rhs_bytes) PrefetchLine(rhs + in_rhs);
    }
    const uint32_t in_lhs = ((blockIdx.y * gridDim.x + blockIdx.x) * kWarpgroup + thread) * kLine;
    if (in_lhs < lhs_bytes) PrefetchLine(lhs + in_lhs);
  }
};

}  // namespace jaxbf16::gemm
