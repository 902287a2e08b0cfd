// The producer warps that quantize operand B on its way into the pipeline. They give the same
// bytes as the `quantize` kernel.
//
// A task is eight rows of one stage. Warps take tasks round robin, so many loads are in flight.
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

template <typename C, int kWarps, typename Pair, typename Scheduler>
__device__ void QuantizeOperandFrom(SharedStorage<C>& smem, const Scheduler& scheduler,
                                    const QuantizeParams& params, int warp) {
  // A wider tile is planned only for more rows than the narrowest has.
  constexpr int kLeastTasks =
      C::kTileN > kMaxQuantizedRows ? kMaxQuantizedRows / kRowsPerTask + 1 : 1;
  static_assert(kWarps <= kLeastTasks * C::kStages,
                "a warp that skips every stage would misread a phase");
  static_assert(C::kColumnScales && C::kCanQuantize);
  constexpr auto kFormat = C::kTypeB == DType::kE4M3 ? __NV_E4M3 : __NV_E5M2;
  constexpr int kVecsPerBlock = kBlock / fp8::kVecSize, kPerLane = kVecsPerBlock / 4;
  const int lane = threadIdx.x % kWarp, quarter = lane % 4;
  const int tasks = params.TasksPerStage(), vecs_per_row = params.k / fp8::kVecSize;

  PipelineState<C> state;
  int task = warp;
  scheduler.ForEachWorkTile([&](const WorkTile& work) {
    const int64_t first_row = int64_t{scheduler.CoordOf(work).batch} * params.rows;
    for (int k = work.k_begin; k < work.k_end; ++k, task -= tasks, state.Advance()) {
      for (; task < tasks; task += kWarps) {
        // A lane loads two adjacent vectors from each half of the block. They make 16 bytes in FP8.
        const int row = task * kRowsPerTask + lane / 4;
        const auto* from =
            static_cast<const fp8::Vec8<Pair>*>(params.x.values) + (first_row + row) * vecs_per_row;
        fp8::Vec8<Pair> vecs[kPerLane] = {};
#pragma unroll
        for (int i = 0; i < kPerLane; ++i) {
          const int vec = k * kVecsPerBlock + i / 2 * 8 + quarter * 2 + i % 2;
          if (row < params.rows && vec < vecs_per_row)
            vecs[i] = fp8::Load<C::kInputMayBePending>(from + vec);
        }

        // The block's four lanes reduce its amax, which gives the scale.
        Pair largest = {};
#pragma unroll
        for (const auto& vec : vecs) {
          largest = fp8::MaxMagnitude(largest, fp8::MaxMagnitude(vec));
        }
        uint32_t amax = fp8::MagnitudeBits(largest);
        amax = max(amax, __shfl_xor_sync(~0u, amax, 1));
        amax = max(amax, __shfl_xor_sync(~0u, amax, 2));
        const fp8::Scale scale = fp8::ScaleFor<kFormat>(amax, params.x.power_of_two);

        // Once the stage is empty, write the values with the swizzle that TMA would give them.
        WaitBarrier(smem.empty[state.stage], state.phase ^ 1);
#pragma unroll
        for (int i = 0; i < kPerLane; i += 2) {
          const uint2 low = fp8::Encode<kFormat>(vecs[i], scale.inverse);
          const uint2 high = fp8::Encode<kFormat>(vecs[i + 1], scale.inverse);
          uint8_t* to = smem.stages[state.stage].b + Swizzle128(row, 2 * i + quarter);
          *reinterpret_cast<uint4*>(to) = {low.x, low.y, high.x, high.y};
        }
        if (quarter == 0) smem.scales[state.scale_slot].b[ColumnScaleIndex(row)] = scale.value;
        ptx::fence_proxy_async(ptx::space_shared);
        ptx::mbarrier_arrive(&smem.full[state.stage]);
      }
    }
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
