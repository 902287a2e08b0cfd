// The blockwise FP8 GEMM for sm_90a: a persistent, warp-specialized kernel.
//
// A CTA starts with one or two consumer warpgroups, which run the mainloop and the epilogue. The
// producer warpgroup follows. Its warps have these roles, in order:
//   - one loads operand A;
//   - one for each consumer warpgroup stores that warpgroup's epilogue subtiles;
//   - one loads operand B. If B is not yet in FP8, ten warps quantize it instead. If A is
//     gathered, this warp also copies half of that.
//
// "Block" always means a quantization block of 128 elements here, and never a CTA.
#pragma once

#include "kernels/sm90_gemm/epilogue.cuh"
#include "kernels/sm90_gemm/epilogue_experts.cuh"
#include "kernels/sm90_gemm/epilogue_store.cuh"
#include "kernels/sm90_gemm/mainloop.cuh"
#include "kernels/sm90_gemm/producer.cuh"
#include "kernels/sm90_gemm/producer_gather.cuh"
#include "kernels/sm90_gemm/producer_quantize.cuh"
#include "kernels/sm90_gemm/split_k.cuh"

namespace jaxbf16::gemm {

// The functor is a base, so that it takes no room in the kernels that have none.
template <typename C, typename Scheduler>
struct KernelParams : C::Functor {
  L2Prefetch l2_prefetch;
  bool multicast, split_k;  // What the CTAs of a cluster do together, if anything.
  Scheduler scheduler;
  OperandParams a[C::kPartsOfA], b[C::kPartsOfB];
  QuantizeParams quantize;  // If it has values, it replaces `b` and `b_maps`.
  EpilogueParams epilogue;
  OperandMaps a_maps[C::kPartsOfA], b_maps[C::kPartsOfB];
  CUtensorMap out_map;
  GatherParams gather;  // In kernels that gather, it replaces `a_maps`.
  StackEntry stack;
  uint32_t prefetch_pause;  // The cycles before each prefetch of `StoreMode::kTmaReduceAdd`.
};

__device__ inline TileCoord KeepInRegisters(const TileCoord& tile) {
  return {int(KeepInRegister(tile.batch)), int(KeepInRegister(tile.row)),
          int(KeepInRegister(tile.column))};
}

template <int kCount>
__device__ void InitBarriers(uint64_t (&barriers)[kCount], uint32_t arrivals) {
#pragma unroll
  for (uint64_t& barrier : barriers) ptx::mbarrier_init(&barrier, arrivals);
  ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
}

template <typename C, typename Scheduler>
__global__ void __launch_bounds__(C::kThreads, 1)
    GemmKernel(const __grid_constant__ KernelParams<C, Scheduler> params) {
  static_assert(sizeof(SharedStorage<C>) <= kMaxSmemBytes);
  static_assert(!Scheduler::kMGrouped || !(C::kCanBypassTma || C::kCanFuse),
                "only `StoreGroupedSubtiles` stops at the end of a group");
  extern __shared__ __align__(1024) uint8_t smem_bytes[];  // The swizzle repeats every 1024 bytes.
  auto& smem = *reinterpret_cast<SharedStorage<C>*>(smem_bytes);

  // Narrow tiles serve small problems, so they start their first reads before any setup.
  if constexpr (C::kTileN <= 128) {
    constexpr uint32_t kMinRhsRows = C::kTileN == 128 ? 128 : 64;  // In a tile, swapped or not.
    params.l2_prefetch.template Issue<kMinRhsRows>();
  }
  const typename C::Functor& functor = params;
  const int warp = WarpUniform(threadIdx.x / kWarp);
  const bool quantizes = C::kCanQuantize && params.quantize.x.values;
  const bool split_k = C::kCanSplitK && params.split_k;

  // Initialize the mbarriers and prefetch the tensor maps. Three warps share this, to end sooner.
  if (warp == 0 && ElectOne()) {
    const uint32_t b_arrivals =
        quantizes ? params.quantize.TasksPerStage() * kWarp : kArrivalsPerProducer;
    InitBarriers(smem.full, kArrivalsPerProducer + b_arrivals);
  } else if (warp == 1 && ElectOne()) {
    InitBarriers(smem.empty, EmptyBarrierArrivals<C>(params.multicast));
  } else if (warp == 2 && ElectOne()) {
    params.a_maps[0].Prefetch();
    if (!quantizes) params.b_maps[0].Prefetch();
    InitBarriers(smem.subtiles_full, kWarpgroup);
    InitBarriers(smem.subtiles_empty, Scheduler::kMGrouped ? kWarp : 1);
    InitBarriers(smem.split_k_full, 1);
  }
  __syncthreads();

  // No CTA may touch another's smem before that one has its mbarriers. Multicast does so from the
  // first stage, so it waits here. Split-K does so only in its reduction, and waits there.
  if (params.multicast || split_k) ptx::barrier_cluster_arrive(ptx::sem_relaxed);
  if (params.multicast) ptx::barrier_cluster_wait();

  // The accumulators of a wide tile need registers that the producer warpgroup gives up.
  constexpr bool kReallocatesRegisters = C::kTileN >= 128;
  constexpr int kRegistersAtLaunch = 168, kProducerRegisters = 40;
  constexpr int kConsumerRegisters = (3 * kRegistersAtLaunch - kProducerRegisters) / 2;
  static_assert(!kReallocatesRegisters || (C::kConsumers == 2 && C::kThreads == 3 * kWarpgroup),
                "a consumer would wait forever for registers that no warpgroup gives up");

  if (const int producer_warp = warp - 4 * C::kConsumers; producer_warp >= 0) {
    if constexpr (kReallocatesRegisters) DeallocRegisters<kProducerRegisters>();
    if (producer_warp == 0) {
      // This warp loads A, which is never multicast.
      if constexpr (C::kGathers) {
        GatherFirstHalfOfA(smem, params.scheduler, params.gather, params.a[0]);
      } else {
        LoadOperand<C, /*kIsA=*/true>(smem, params.scheduler, params.a_maps, params.a, false);
      }
    } else if (producer_warp <= C::kConsumers) {
      // These are the store warps. The cluster wait is only for racecheck, which blocks any wait
      // on that barrier until every thread has waited or exited.
      if (split_k) ptx::barrier_cluster_wait();
      if constexpr (C::kGathers) {
        ServeExpertFunctor(smem, params.scheduler, functor, producer_warp - 1);
      } else if constexpr (Scheduler::kMGrouped) {
        StoreGroupedSubtiles(smem, params.scheduler, params.out_map, params.epilogue,
                             producer_warp - 1);
      } else if constexpr (C::kHasFunctor) {
        if (ElectOne()) {
          ServeFunctor(smem, params.scheduler, params.out_map, functor, producer_warp - 1);
        }
      } else if (params.epilogue.store_mode != StoreMode::kFused &&
                 (!split_k || IsLastCtaOfCluster()) && ElectOne()) {
        PrefetchTensorMap(&params.out_map);
        StoreSubtiles(smem, params.scheduler, params.out_map, params.epilogue, params.stack,
                      params.prefetch_pause, producer_warp - 1);
      }
    } else if (quantizes) {
      // All the remaining warps quantize B on its way into the pipeline.
      if constexpr (C::kCanQuantize) {
        QuantizeOperand<C, C::kProducerWarps - 2>(smem, params.scheduler, params.quantize,
                                                  producer_warp - 2);
      }
    } else if (producer_warp == C::kConsumers + 1) {
      // This warp loads B.
      if constexpr (C::kGathers) {
        LoadOperand<C, /*kIsA=*/false>(smem, params.scheduler, params.b_maps, params.b,
                                       params.multicast, SecondHalfOfA<C>{smem, params.gather});
      } else {
        LoadOperand<C, /*kIsA=*/false>(smem, params.scheduler, params.b_maps, params.b,
                                       params.multicast);
      }
    }
  } else {
    // Each consumer warpgroup computes 64 rows of every tile that the scheduler gives this CTA.
    if constexpr (kReallocatesRegisters) AllocRegisters<kConsumerRegisters>();
    const int warpgroup = warp / 4;
    Mainloop<C> mainloop(smem, warpgroup, params.multicast);
    Epilogue<C> epilogue(smem, params.epilogue, warpgroup);

    params.scheduler.ForEachWorkTile([&](const WorkTile& work) {
      // A narrow tile is about to stall on memory anyway, so it computes its coordinates now.
      // Other tiles leave that to the epilogue, which seldom needs them.
      constexpr bool kEarlyCoord = C::kCanBypassTma;
      const TileCoord tile =
          kEarlyCoord ? KeepInRegisters(params.scheduler.CoordOf(work)) : TileCoord{};

      // Run the mainloop. An empty group of K has nothing to multiply, and gives zeros.
      Accumulators<C> acc;
      if (Scheduler::kKGrouped && work.k_end == work.k_begin) {
#pragma unroll
        for (float& value : acc) value = 0;
      } else {
        mainloop.Run(work.k_end - work.k_begin, acc);
      }

      // With split-K, only the CTA that receives the others' accumulators runs the epilogue.
      if (split_k && !ReduceSplitK(smem, warpgroup, acc)) return;
      const auto get_coord = [&] { return kEarlyCoord ? tile : params.scheduler.CoordOf(work); };
      if constexpr (C::kHasFunctor) {
        epilogue.RunFunctor(functor, acc, C::kGathers ? TileCoord{} : get_coord());
      } else {
        epilogue.Run(work, acc, get_coord);
      }
    });

    // With multicast, a CTA must not exit while its peer can still arrive on its empty barriers.
    if (params.multicast) {
      ptx::barrier_cluster_arrive(ptx::sem_release);
      ptx::barrier_cluster_wait();
    }
  }
}

}  // namespace jaxbf16::gemm
