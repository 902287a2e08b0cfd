// The GEMM for a few tokens, whose time is that of reading its weights. One launch serves several
// weights that share an input, or a SwiGLU's gate and up.
//
// The weights are operand A, and each consumer warpgroup has 64 rows of one of them. After the
// consumers come one warp that loads the weights, and the warps that quantize x into operand B. The
// results are so small that the consumers store them from their registers.
#pragma once

#include "kernels/common/activations.cuh"
#include "kernels/sm90_gemm/kernel.cuh"
#include "kernels/sm90_gemm/tile_scheduler_few_tokens.cuh"

namespace jaxbf16::gemm {

template <int kTile>
struct FewTokensConfig : KernelConfig<kTile, DType::kE4M3, DType::kE4M3, EpilogueKind::kBf16Only> {
  // Twice the tokens need twice the warps.
  static constexpr int kQuantizingWarps = 10 * FewTokensConfig::kTileN / kMaxQuantizedRows;
  static constexpr int kLoaderWarp = 4 * FewTokensConfig::kConsumers;
  static constexpr int kThreads = (kLoaderWarp + 1 + kQuantizingWarps) * kWarp;
  static constexpr bool kInputMayBePending = true;
};

// A stack of weights [n, K] in 128x128 blocks, and one of results [tokens, n].
struct WeightAndResult {
  const uint8_t* values;
  const float* scales;
  __nv_bfloat16* out;
  int n;
};

struct FewTokensParams {
  QuantizeParams quantize;
  bool gated;          // The slices of the two weights take turns, and the result is their SwiGLU.
  bool x_is_pending;   // The previous launch is still writing it.
  bool has_dependent;  // The next launch overlaps this one.
  int count, k_blocks;
  WeightAndResult weights[kMaxTerms];
  OperandMaps maps[kMaxTerms];
};

template <typename Scheduler>
struct ScheduledParams : FewTokensParams {
  Scheduler scheduler;
};

// The 64 rows of one consumer. Those past the weight's end stay stale in smem, and are dropped.
struct Slice {
  int weight, first_row;
};

template <typename C>
__device__ Slice SliceOf(const FewTokensParams& params, int tile, int consumer) {
  if (C::kConsumers == 2 && params.gated) return {consumer, tile * kWgmmaM};
  Slice slice{0, (tile * C::kConsumers + consumer) * kWgmmaM};
  for (; slice.weight + 1 < params.count; ++slice.weight) {
    const int rows = (params.weights[slice.weight].n + kWgmmaM - 1) / kWgmmaM * kWgmmaM;
    if (slice.first_row < rows) break;
    slice.first_row -= rows;
  }
  return slice;
}

// The loader needs most of a microsecond to start. Meanwhile the consumers prefetch into L2 the
// first blocks of their first slice.
template <typename C, typename Scheduler>
__device__ void PrefetchFirstBlocks(const ScheduledParams<Scheduler>& params, int consumer) {
  constexpr int kBlocksPerThread = 2, kThreadsPerRow = kWarpgroup / kWgmmaM;
  const WorkTile work = params.scheduler.FirstWorkTile();
  const Matrices at = params.scheduler.MatricesOf(work);
  if (at.of_weight < 0) return;
  const Slice slice = SliceOf<C>(params, at.tile, consumer);
  const WeightAndResult& w = params.weights[slice.weight];
  const int thread = threadIdx.x % kWarpgroup, row = slice.first_row + thread / kThreadsPerRow;
#pragma unroll
  for (int i = 0; i < kBlocksPerThread; ++i) {
    const int k = work.k_begin + i * kThreadsPerRow + thread % kThreadsPerRow;
    if (row < w.n && k < work.k_end) {
      PrefetchLine(w.values + (int64_t{at.of_weight} * w.n + row) * params.quantize.k + k * kBlock);
    }
  }
}

template <typename C, typename Scheduler>
__device__ void LoadWeights(SharedStorage<C>& smem, const ScheduledParams<Scheduler>& params) {
  constexpr int kSliceBytes = kWgmmaM * kBlock;
  PipelineState<C> state;
  params.scheduler.ForEachWorkTile([&](const WorkTile& work) {
    // A slice lies within one row of blocks, so all its rows have the same scale.
    const Matrices at = params.scheduler.MatricesOf(work);
    int first_rows[C::kConsumers];
    const CUtensorMap* maps[C::kConsumers];
    const float* scales[C::kConsumers];
    uint32_t bytes = 0;
#pragma unroll
    for (int i = 0; i < C::kConsumers; ++i) {
      const auto [weight, first_row] = SliceOf<C>(params, at.tile, i);
      const WeightAndResult& w = params.weights[weight];
      const OperandMaps& own = params.maps[weight];
      // The comparisons must not read the clamped count, for ptxas 13.0 merges them with it
      // wrongly.
      const int rows_left = w.n - first_row;
      first_rows[i] = first_row, bytes += max(0, min(rows_left, kWgmmaM)) * kBlock;
      maps[i] = rows_left >= kWgmmaM ? &own.whole : rows_left > 0 ? &own.partial : nullptr;
      const int64_t row_of_blocks =
          at.of_weight * CeilDiv(w.n, kBlock) + min(first_row, w.n - 1) / kBlock;
      scales[i] = w.scales + row_of_blocks * params.k_blocks;
    }

#pragma unroll 1
    for (int k = work.k_begin; k < work.k_end; ++k, state.Advance()) {
      uint64_t& full = smem.full[state.stage];
      WaitBarrier(smem.empty[state.stage], state.phase ^ 1);
      if (ElectOne()) {
        ArriveExpectTx(full, bytes);
#pragma unroll
        for (int i = 0; i < C::kConsumers; ++i) {
          if (!maps[i]) continue;
          const int32_t coords[] = {k * kBlock, first_rows[i], at.of_weight};
          StreamBox(smem.stages[state.stage].a + i * kSliceBytes, maps[i], coords, full);
        }
      }
#pragma unroll
      for (int row = 0; row < C::kTileM; row += kWarp) {
        CpAsync(smem.scales[state.scale_slot].a + row + Lane(), scales[row / kWgmmaM] + k);
      }
      ptx::cp_async_mbarrier_arrive_noinc(&full);
    }
  });
  CpAsyncWaitAll();
}

// A thread's results. Pair 2 * j + r is in its row r, and has two of the tokens from 8 * j on.
template <typename C>
using Pairs = __nv_bfloat162[C::kTileN / 4];

// Makes the first consumer's pairs the SwiGLU of its own and the second's.
template <typename C>
__device__ void ApplySwiglu(SharedStorage<C>& smem, int consumer, Pairs<C>& pairs) {
  static_assert(kWarpgroup * sizeof(Pairs<C>) <= sizeof(smem.subtiles[0]));
  auto* up = reinterpret_cast<__nv_bfloat162*>(smem.subtiles[C::kConsumers - 1]);
  up += threadIdx.x % kWarpgroup;
  if (consumer == 1) {
#pragma unroll
    for (int i = 0; i < C::kTileN / 4; ++i) up[i * kWarpgroup] = pairs[i];
  }
  SyncConsumers();
  if (consumer == 0) {
#pragma unroll
    for (int i = 0; i < C::kTileN / 4; ++i) pairs[i] = Swiglu(pairs[i], up[i * kWarpgroup]);
  }
  SyncConsumers();  // The next tile overwrites the buffer.
}

template <typename C>
__device__ void StorePairs(const FewTokensParams& params, Matrices at, int consumer,
                           const Pairs<C>& pairs) {
  const Slice slice = SliceOf<C>(params, at.tile, consumer);
  const WeightAndResult& w = params.weights[slice.weight];
  const int upper_row = slice.first_row + threadIdx.x % kWarpgroup / kWarp * 16 + Lane() / 4;
#pragma unroll
  for (int i = 0; i < C::kTileN / 4; ++i) {
    const int row = upper_row + i % 2 * 8, token = i / 2 * 8 + Lane() % 4 * 2;
    __nv_bfloat16* to = w.out + (int64_t{at.of_result} * params.quantize.rows + token) * w.n + row;
    if (row < w.n && token < params.quantize.rows) to[0] = pairs[i].x;
    if (row < w.n && token + 1 < params.quantize.rows) to[w.n] = pairs[i].y;
  }
}

template <typename C, typename Scheduler>
__global__ void __launch_bounds__(C::kThreads, 1)
    FewTokensKernel(const __grid_constant__ ScheduledParams<Scheduler> params) {
  static_assert(sizeof(SharedStorage<C>) <= kMaxSmemBytes);
  extern __shared__ __align__(1024) uint8_t smem_bytes[];  // The swizzle repeats every 1024 bytes.
  auto& smem = *reinterpret_cast<SharedStorage<C>*>(smem_bytes);
  const int warp = WarpUniform(threadIdx.x / kWarp), consumer = warp / 4;
  const bool split_k = gridDim.x > 1;

  // The next launch may start on any SM that is free, and waits only for its x.
  if (params.has_dependent) cudaTriggerProgrammaticLaunchCompletion();

  // Initialize the mbarriers and prefetch the tensor maps, as `GemmKernel` does.
  if (warp < C::kLoaderWarp) {
    PrefetchFirstBlocks<C>(params, consumer);
  } else if (warp == C::kLoaderWarp) {
    if (Lane() < params.count) params.maps[Lane()].Prefetch();
  } else if (warp == C::kLoaderWarp + 1 && ElectOne()) {
    InitBarriers(smem.full, kArrivalsPerProducer + params.quantize.TasksPerStage() * kWarp);
  } else if (warp == C::kLoaderWarp + 2 && ElectOne()) {
    InitBarriers(smem.empty, EmptyBarrierArrivals<C>(/*multicast=*/false));
    InitBarriers(smem.split_k_full, 1);
  }
  __syncthreads();
  if (split_k) ptx::barrier_cluster_arrive(ptx::sem_relaxed);

  if (warp == C::kLoaderWarp) {
    LoadWeights(smem, params);
  } else if (warp > C::kLoaderWarp) {
    if (params.x_is_pending) cudaGridDependencySynchronize();
    QuantizeOperandFrom<C, C::kQuantizingWarps, __nv_bfloat162>(
        smem, params.scheduler, params.quantize, warp - C::kLoaderWarp - 1);
  } else {
    Mainloop<C> mainloop(smem, consumer, /*multicast=*/false);
    params.scheduler.ForEachWorkTile([&](const WorkTile& work) {
      Accumulators<C> acc;
      mainloop.Run(work.k_end - work.k_begin, acc);
      if (split_k && !ReduceSplitK(smem, consumer, acc)) return;

      Pairs<C> pairs;
#pragma unroll
      for (int i = 0; i < C::kTileN / 4; ++i) pairs[i] = RoundToBf16(acc[2 * i], acc[2 * i + 1]);
      if (C::kConsumers == 2 && params.gated) {
        ApplySwiglu(smem, consumer, pairs);
        if (consumer == 1) return;
      }
      StorePairs<C>(params, params.scheduler.MatricesOf(work), consumer, pairs);
    });
  }
}

}  // namespace jaxbf16::gemm
