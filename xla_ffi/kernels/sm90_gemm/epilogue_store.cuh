// The store warps. Each moves one consumer warpgroup's subtiles from smem to global memory, and
// waits for TMA so that the consumers do not have to.
#pragma once

#include <cuda.h>

#include "kernels/sm90_gemm/epilogue.cuh"

namespace jaxbf16::gemm {

// One thread runs this, in dense and K-grouped GEMMs.
template <typename C, typename Scheduler>
__device__ void StoreSubtiles(SharedStorage<C>& smem, const Scheduler& scheduler,
                              const CUtensorMap& map, const EpilogueParams& params,
                              const StackEntry& stack, uint32_t prefetch_pause, int warpgroup) {
  const int subtiles = SubtileLayout<C>::kChunks << params.stages_f32<C>();
  const int per_round = params.subtiles_per_round<C>();
  const bool reduce_add = !C::kBf16Only && params.store_mode == StoreMode::kTmaReduceAdd;
  uint32_t phase = 0;
  scheduler.ForEachWorkTile([&](const WorkTile& work) {
    if (params.bypasses_tma<C>(work)) return;
    TileCoord tile = scheduler.CoordOf(work);
    if (!Scheduler::kKGrouped && reduce_add && stack.index) {
      tile.batch = tile.batch * stack.depth + min(*stack.index, stack.depth - 1);
    }
    const auto for_subtiles = [&](int first, int count, auto visit) {
#pragma unroll 1
      for (int i = 0; i < count; ++i) {
        const int2 origin = SubtileLayout<C>::Origin(
            tile, warpgroup, first + i, params.stages_f32<C>(), params.is_transposed<C>());
        const int32_t coords[] = {origin.x, origin.y, tile.batch};
        visit(coords, smem.subtiles[warpgroup] + i * kSubtileBytes);
      }
    };

    // A reduction reads the old result, so bring that into L2. All CTAs get here together, and a
    // burst would hold up their operands. So the prefetches are spread over most of the mainloop.
    if (reduce_add) {
      for_subtiles(0, subtiles, [&](auto& coords, auto) {
        Pause(prefetch_pause);
        PrefetchBox(&map, coords);
      });
    }

    // In each round, wait for the consumers, store their subtiles, and hand the smem back.
#pragma unroll 1
    for (int first = 0; first < subtiles; first += per_round, phase ^= 1) {
      WaitBarrier(smem.subtiles_full[warpgroup], phase);
      for_subtiles(first, min(per_round, subtiles - first), [&](auto& coords, const uint8_t* from) {
        if (reduce_add) {
          ptx::cp_reduce_async_bulk_tensor(ptx::space_global, ptx::space_shared, ptx::op_add, &map,
                                           coords, from);
        } else {
          ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, &map, coords, from);
        }
        ptx::cp_async_bulk_commit_group();
        // TMA works in order, so storing one subtile at a time lets the next tile's loads through.
        if (!work.is_last) ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
      });
      ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
      ptx::mbarrier_arrive(&smem.subtiles_empty[warpgroup]);
    }
  });
}

// One thread runs this, in kernels with a functor. It loads any sources during the tile's mainloop.
template <typename C, typename Scheduler>
__device__ void ServeFunctor(SharedStorage<C>& smem, const Scheduler& scheduler,
                             const CUtensorMap& out_map, const typename C::Functor& functor,
                             int warpgroup) {
  constexpr int kChunks = SubtileLayout<C>::kChunks;
  uint64_t &empty = smem.subtiles_empty[warpgroup], &full = smem.subtiles_full[warpgroup];
  uint32_t phase = 0;
  scheduler.ForEachWorkTile([&](const WorkTile& work) {
    const TileCoord tile = scheduler.CoordOf(work);
    const auto for_subtiles = [&](int first, int end, auto visit) {
#pragma unroll 1
      for (int i = first; i < end; ++i) {
        const Box box = functor.BoxOf(i, tile.column, out_map);
        const int32_t coords[] = {box.column, tile.row + warpgroup * kWgmmaM, tile.batch};
        visit(i, box.map, coords, smem.subtiles[warpgroup] + i * kSubtileBytes);
      }
    };

    // Hand the subtiles to the consumers, at once or when their sources have arrived.
    const int sources = functor.SourceOf(0) ? kChunks : 0;
    ArriveExpectTx(empty, sources * kSubtileBytes);
    for_subtiles(0, sources, [&](int i, auto, auto& coords, uint8_t* to) {
      ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, to, functor.SourceOf(i),
                                coords, &empty);
    });

    WaitBarrier(full, phase);
    phase ^= 1;
    const int first = functor.stores_accumulators() ? 0 : kChunks;
    for_subtiles(first, C::kSubtiles, [&](int, auto* map, auto& coords, const uint8_t* from) {
      ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, map, coords, from);
      ptx::cp_async_bulk_commit_group();
      ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
    });
  });
}

// A whole warp runs this, in M-grouped GEMMs, where a tile may reach into another group's rows.
template <typename C, typename Scheduler>
__device__ void StoreGroupedSubtiles(SharedStorage<C>& smem, const Scheduler& scheduler,
                                     const CUtensorMap& map, const EpilogueParams& params,
                                     int warpgroup) {
  constexpr int kVectorsPerRow = 128 / sizeof(uint4), kRowsAtOnce = kWarp / kVectorsPerRow;
  const bool f32 = params.stages_f32<C>();
  const int per_vector = f32 ? 4 : 8;
  const int64_t stride = params.n / per_vector;
  auto* const out = static_cast<uint4*>(params.out.values);

  // Rows that are in no group get zeros. All the grid's store warps share that work, and do it
  // during the first mainloop.
  scheduler.ForEachUngroupedSpan([&](int begin, int end) {
    const int cta = blockIdx.y * gridDim.x + blockIdx.x;
    const int thread = (cta * C::kConsumers + warpgroup) * kWarp + Lane();
    const int threads = gridDim.y * gridDim.x * C::kConsumers * kWarp;
    for (int64_t i = begin * stride + thread; i < end * stride; i += threads) out[i] = {};
  });

  const int subtiles = SubtileLayout<C>::kChunks << f32, per_round = params.subtiles_per_round<C>();
  const int vector = Lane() % kVectorsPerRow, lane_row = Lane() / kVectorsPerRow;
  uint32_t phase = 0;
  scheduler.ForEachWorkTile([&](const WorkTile& work) {
    const TileCoord tile = scheduler.CoordOf(work);
#pragma unroll 1
    for (int first = 0; first < subtiles; first += per_round, phase ^= 1) {
      WaitBarrier(smem.subtiles_full[warpgroup], phase);
#pragma unroll 1
      for (int i = 0; i < min(per_round, subtiles - first); ++i) {
        // TMA stores a subtile that lies wholly inside the group.
        const int2 origin = SubtileLayout<C>::Origin(tile, warpgroup, first + i, f32, false);
        if (origin.y >= tile.store_begin && origin.y + kWgmmaM <= tile.store_end) {
          if (ElectOne()) {
            const int32_t coords[] = {origin.x, origin.y, 0};
            ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, &map, coords,
                                      smem.subtiles[warpgroup] + i * kSubtileBytes);
            ptx::cp_async_bulk_commit_group();
            ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
          }
          continue;
        }

        // TMA cannot leave rows out, so the lanes store a partial subtile.
        const int column = origin.x + vector * per_vector;
        const int end = column < params.n ? min(tile.store_end - origin.y, kWgmmaM) : 0;
        const uint32_t subtile = SmemAddress(smem.subtiles[warpgroup]) + i * kSubtileBytes;
        uint4* const top = out + origin.y * stride + (f32 ? column / 4 : column / 8);
#pragma unroll 2
        for (int row = max(tile.store_begin - origin.y, 0) + lane_row; row < end;
             row += kRowsAtOnce) {
          top[row * stride] = SmemAt<uint4>(subtile + Swizzle128(row, vector));
        }
      }
      ptx::mbarrier_arrive(&smem.subtiles_empty[warpgroup]);
    }
  });
}

}  // namespace jaxbf16::gemm
