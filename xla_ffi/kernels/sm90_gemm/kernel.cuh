// The blockwise FP8 GEMM: a persistent block whose warps each keep to one job.
//
// One or two warpgroups multiply. The helper warps come after them, in this order:
//   - one loads the left operand;
//   - one for each warpgroup stores its results;
//   - one loads the right operand, or all the rest quantize it.
#pragma once

#include "kernels/sm90_gemm/epilogue.cuh"
#include "kernels/sm90_gemm/epilogue_store.cuh"
#include "kernels/sm90_gemm/mainloop.cuh"
#include "kernels/sm90_gemm/producer.cuh"
#include "kernels/sm90_gemm/producer_quantize.cuh"
#include "kernels/sm90_gemm/split_k.cuh"

namespace jaxbf16::gemm {

template <typename Scheduler>
struct Arguments {
  HeadStart head_start;
  bool paired, split;  // What the blocks of a cluster do together.
  Scheduler scheduler;
  Side left, right;
  Source source;  // In place of `right`, if it has values.
  Destination out;
  Boxes left_boxes, right_boxes;
  CUtensorMap out_map;
};

__device__ inline Tile Kept(const Tile& tile) {
  return {int(Kept(tile.batch)), int(Kept(tile.row)), int(Kept(tile.column))};
}

template <int kCount>
__device__ void Initialize(uint64_t (&barriers)[kCount], uint32_t arrivals) {
#pragma unroll
  for (uint64_t& barrier : barriers) ptx::mbarrier_init(&barrier, arrivals);
  ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
}

template <typename C, typename Scheduler>
__global__ void __launch_bounds__(C::kThreads, 1)
    Kernel(const __grid_constant__ Arguments<Scheduler> args) {
  static_assert(sizeof(Shared<C>) <= kMostSharedBytes);
  static_assert(!Scheduler::kGroupsRows || !(C::kCanSkipCopy || C::kCanFinish),
                "only `StoreRows` stops at the end of a group");
  extern __shared__ __align__(1024) uint8_t memory[];  // The swizzle repeats after 1024 bytes.
  auto& shared = *reinterpret_cast<Shared<C>*>(memory);
  if constexpr (C::kColumns <= 128) {
    constexpr uint32_t kRowsOfB = C::kColumns == 128 ? 128 : 64;  // The tile has at least these.
    args.head_start.template Prefetch<kRowsOfB>();
  }
  const int warp = Uniform(threadIdx.x / kWarp);
  const bool quantizes = C::kCanQuantize && args.source.x.values;
  const bool split = C::kCanSplit && args.split;

  // Three warps share the setup, to be done sooner.
  if (warp == 0 && ElectOne()) {
    const uint32_t of_right = quantizes ? args.source.TurnsPerStage() * kWarp : kArrivalsPerLoader;
    Initialize(shared.full, kArrivalsPerLoader + of_right);
  } else if (warp == 1 && ElectOne()) {
    Initialize(shared.empty, ArrivalsToEmpty<C>(args.paired));
  } else if (warp == 2 && ElectOne()) {
    args.left_boxes.Prefetch();
    if (!quantizes) args.right_boxes.Prefetch();
    Initialize(shared.panels_full, kWarpgroup);
    Initialize(shared.panels_empty, Scheduler::kGroupsRows ? kWarp : 1);
    Initialize(shared.parts_arrived, 1);
  }
  __syncthreads();

  // No block may reach into another before that has its barriers. Pairs do so from the start, and
  // the parts of a split at their end.
  if (args.paired || split) ptx::barrier_cluster_arrive(ptx::sem_relaxed);
  if (args.paired) ptx::barrier_cluster_wait();

  // A wide tile's sums need the registers of the helpers.
  constexpr bool kMovesRegisters = C::kColumns >= 128;
  constexpr int kRegistersAtLaunch = 168, kHelperRegisters = 40;
  constexpr int kMathRegisters = (3 * kRegistersAtLaunch - kHelperRegisters) / 2;
  static_assert(!kMovesRegisters || (C::kWarpgroups == 2 && C::kThreads == 3 * kWarpgroup),
                "a warpgroup waits forever for registers that none gives up");

  if (const int helper = warp - 4 * C::kWarpgroups; helper >= 0) {
    if constexpr (kMovesRegisters) GiveUpRegisters<kHelperRegisters>();
    if (helper == 0) {
      Load<C, true>(shared, args.scheduler, args.left_boxes, args.left, /*shares=*/false);
    } else if (helper <= C::kWarpgroups) {
      // Only for racecheck, which holds up a wait until all threads have waited or left.
      if (split) ptx::barrier_cluster_wait();
      if constexpr (Scheduler::kGroupsRows) {
        StoreRows(shared, args.scheduler, args.out_map, args.out, helper - 1);
      } else if (args.out.exit != Exit::kThreads && (!split || IsLastOfCluster()) && ElectOne()) {
        PrefetchTensorMap(&args.out_map);
        Store(shared, args.scheduler, args.out_map, args.out, helper - 1);
      }
    } else if (quantizes) {
      if constexpr (C::kCanQuantize) {
        Quantize<C, C::kHelperWarps - 2>(shared, args.scheduler, args.source, helper - 2);
      }
    } else if (helper == C::kWarpgroups + 1) {
      Load<C, false>(shared, args.scheduler, args.right_boxes, args.right, args.paired);
    }
  } else {
    if constexpr (kMovesRegisters) TakeRegisters<kMathRegisters>();
    const int warpgroup = warp / 4;
    MainLoop<C> main_loop(shared, warpgroup, args.paired);
    Epilogue<C> epilogue(shared, args.out, warpgroup);

    args.scheduler.ForEachJob([&](const Job& job) {
      // A narrow tile waits for memory now, which is the time to find out where it is.
      constexpr bool kLocatesFirst = C::kCanSkipCopy;
      const Tile tile = kLocatesFirst ? Kept(args.scheduler.Locate(job)) : Tile{};
      Sums<C> sums;
      if (Scheduler::kGroupsDepth && job.k_end == job.k_begin) {
#pragma unroll
        for (float& sum : sums) sum = 0;
      } else {
        main_loop.Run(job.k_end - job.k_begin, sums);
      }
      if (split && !AddParts(shared, warpgroup, sums)) return;
      epilogue.Run(job, sums, [&] { return kLocatesFirst ? tile : args.scheduler.Locate(job); });
    });

    // Nor may a block leave while the other of its pair still hands stages back to it.
    if (args.paired) {
      ptx::barrier_cluster_arrive(ptx::sem_release);
      ptx::barrier_cluster_wait();
    }
  }
}

}  // namespace jaxbf16::gemm
