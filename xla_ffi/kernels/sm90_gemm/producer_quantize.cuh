// The producer warps that quantize operand B on its way into the pipeline. They give the same
// bytes as the `quantize` kernel.
//
// A task is eight rows of one stage, and a team of warps has one warp for each task. The teams take
// the stages round robin, so many loads are in flight.
#pragma once

#include "kernels/common/fp8.cuh"
#include "kernels/sm90_gemm/pipeline.cuh"
#include "kernels/sm90_gemm/tile_scheduler.cuh"

namespace jaxbf16::gemm {

inline constexpr int kRowsPerTask = 8;  // Four lanes share each 1x128 block.

struct QuantizeParams {
  UnquantizedOperand x;
  int rows, k;

  // The rows of B past these tasks stay stale, and their results are dropped.
  __device__ int TasksPerStage() const { return (rows + kRowsPerTask - 1) / kRowsPerTask; }
};

// A lane has two adjacent vectors from each half of a 1x128 block. They make 16 bytes in FP8.
template <typename Pair>
struct QuarterBlock {
  fp8::Vec8<Pair> vecs[kBlock / fp8::kVecSize / 4];
};

// Whatever lies at `end` or past it is zero.
template <bool kWasPending, typename Pair>
__device__ QuarterBlock<Pair> LoadQuarter(const fp8::Vec8<Pair>* row, int k, int end) {
  QuarterBlock<Pair> quarter = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int vec = k * (kBlock / fp8::kVecSize) + i / 2 * 8 + Lane() % 4 * 2 + i % 2;
    if (vec < end) quarter.vecs[i] = fp8::Load<kWasPending>(row + vec);
  }
  return quarter;
}

template <typename C, typename Pair>
__device__ void QuantizeIntoStage(SharedStorage<C>& smem, const PipelineState<C>& state, int row,
                                  const QuarterBlock<Pair>& own, bool power_of_two) {
  constexpr auto kFormat = C::kTypeB == DType::kE4M3 ? __NV_E4M3 : __NV_E5M2;

  // The block's four lanes reduce its amax, which gives the scale.
  Pair largest = {};
#pragma unroll
  for (const auto& vec : own.vecs) largest = fp8::MaxMagnitude(largest, fp8::MaxMagnitude(vec));
  uint32_t amax = fp8::MagnitudeBits(largest);
  amax = max(amax, __shfl_xor_sync(~0u, amax, 1));
  amax = max(amax, __shfl_xor_sync(~0u, amax, 2));
  const fp8::Scale scale = fp8::ScaleFor<kFormat>(amax, power_of_two);

  // Once the stage is empty, write the values with the swizzle that TMA would give them.
  WaitBarrier(smem.empty[state.stage], state.phase ^ 1);
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    const uint2 low = fp8::Encode<kFormat>(own.vecs[i], scale.inverse);
    const uint2 high = fp8::Encode<kFormat>(own.vecs[i + 1], scale.inverse);
    uint8_t* to = smem.stages[state.stage].b + Swizzle128(row, 2 * i + Lane() % 4);
    *reinterpret_cast<uint4*>(to) = {low.x, low.y, high.x, high.y};
  }
  if (Lane() % 4 == 0) smem.scales[state.scale_slot].b[ColumnScaleIndex(row)] = scale.value;
  ptx::fence_proxy_async(ptx::space_shared);
  ptx::mbarrier_arrive(&smem.full[state.stage]);
}

template <typename C, int kWarps, typename Pair, typename Scheduler>
__device__ void QuantizeOperandFrom(SharedStorage<C>& smem, const Scheduler& scheduler,
                                    const QuantizeParams& params, int warp) {
  static_assert(C::kColumnScales && C::kCanQuantize);
  // A team has one, two or four warps. A wide tile is planned only for three or four tasks.
  constexpr bool kIsWide = C::kTileN > kMaxQuantizedRows;
  static_assert(kWarps % (C::kTileN / kRowsPerTask) == 0, "a spare warp would repeat a task");
  static_assert((kIsWide ? kWarps / 4 : kWarps) <= C::kStages,
                "a warp that skips every stage would misread a phase");
  const int log_team = kIsWide ? 2 : params.TasksPerStage() - 1;
  const int teams = kWarps >> log_team, task = warp & ((1 << log_team) - 1);
  if (task >= params.TasksPerStage()) return;

  const int row = task * kRowsPerTask + Lane() / 4, vecs_per_row = params.k / fp8::kVecSize;
  int skipped = warp >> log_team;  // The blocks of a tile before this team's first.
  PipelineState<C> state;
  state.Advance(skipped);
  scheduler.ForEachWorkTile([&](const WorkTile& work) {
    const int64_t first_row = int64_t{scheduler.CoordOf(work).batch} * params.rows;
    const auto* from =
        static_cast<const fp8::Vec8<Pair>*>(params.x.values) + (first_row + row) * vecs_per_row;
    const int end =
        row < params.rows ? min(vecs_per_row, work.k_end * (kBlock / fp8::kVecSize)) : 0;

    // The next task's loads are in flight while this one is quantized.
    int k = work.k_begin + skipped;
    QuarterBlock<Pair> next = LoadQuarter<C::kInputMayBePending>(from, k, end);
#pragma unroll 1
    for (; k < work.k_end; k += teams, state.Advance(teams)) {
      const QuarterBlock<Pair> own = next;
      next = LoadQuarter<C::kInputMayBePending>(from, k + teams, end);
      QuantizeIntoStage(smem, state, row, own, params.x.power_of_two);
    }
    skipped = k - work.k_end;
  });
}

template <typename C, int kWarps, typename Scheduler>
__device__ void QuantizeOperand(SharedStorage<C>& smem, const Scheduler& scheduler,
                                const QuantizeParams& params, int warp) {
  if (params.x.type == DType::kBf16) {
    QuantizeOperandFrom<C, kWarps, __nv_bfloat162>(smem, scheduler, params, warp);
  } else if (params.x.type == DType::kF16) {
    QuantizeOperandFrom<C, kWarps, __half2>(smem, scheduler, params, warp);
  } else {
    QuantizeOperandFrom<C, kWarps, float2>(smem, scheduler, params, warp);
  }
}

}  // namespace jaxbf16::gemm
