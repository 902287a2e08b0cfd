// The warps that quantize the right operand on its way into the ring, to the bytes of `quantize`.
//
// They take turns, each with eight rows of one stage, so that many loads are in flight.
#pragma once

#include "kernels/common/fp8.cuh"
#include "kernels/sm90_gemm/pipeline.cuh"
#include "kernels/sm90_gemm/tile_scheduler.cuh"

namespace jaxbf16::gemm {

inline constexpr int kRowsPerTurn = 8;  // Four lanes share a block of 128.

struct Source {
  Unquantized x;
  int rows, k;

  // Columns past these turns keep stale bytes, and their sums are dropped.
  __device__ int TurnsPerStage() const { return (rows + kRowsPerTurn - 1) / kRowsPerTurn; }
};

template <typename C, int kWarps, typename Pair, typename Scheduler>
__device__ void QuantizeFrom(Shared<C>& shared, const Scheduler& scheduler, const Source& source,
                             int warp) {
  static_assert(kWarps <= C::kStages, "a warp that skips a whole lap misreads a barrier's parity");
  static_assert(C::kColumnScales && C::kColumns == kMostQuantizedRows);
  constexpr auto kFormat = C::kRight == Type::kE4M3 ? __NV_E4M3 : __NV_E5M2;
  constexpr int kOctetsPerBlock = kBlock / fp8::kOctet, kPerLane = kOctetsPerBlock / 4;
  const int lane = threadIdx.x % kWarp, quarter = lane % 4;
  const int turns = source.TurnsPerStage(), octets_per_row = source.k / fp8::kOctet;

  Position<C> at;
  int turn = warp;
  scheduler.ForEachJob([&](const Job& job) {
    const int64_t first_row = int64_t{scheduler.Locate(job).batch} * source.rows;
    for (int k = job.k_begin; k < job.k_end; ++k, turn -= turns, at.Advance()) {
      for (; turn < turns; turn += kWarps) {
        // A lane takes two neighbouring octets in each half of the block: 16 bytes in FP8.
        const int row = turn * kRowsPerTurn + lane / 4;
        const auto* from = static_cast<const fp8::Octet<Pair>*>(source.x.values) +
                           (first_row + row) * octets_per_row;
        fp8::Octet<Pair> octets[kPerLane] = {};
#pragma unroll
        for (int i = 0; i < kPerLane; ++i) {
          const int octet = k * kOctetsPerBlock + i / 2 * 8 + quarter * 2 + i % 2;
          if (row < source.rows && octet < octets_per_row) octets[i] = fp8::Load(from + octet);
        }

        Pair largest = {};
#pragma unroll
        for (const auto& octet : octets) {
          largest = fp8::MaxMagnitude(largest, fp8::MaxMagnitude(octet));
        }
        uint32_t amax = fp8::MagnitudeBits(largest);
        amax = max(amax, __shfl_xor_sync(~0u, amax, 1));
        amax = max(amax, __shfl_xor_sync(~0u, amax, 2));
        const fp8::Scale scale = fp8::ScaleFor<kFormat>(amax, source.x.power_of_two);

        Await(shared.empty[at.stage], at.parity ^ 1);
#pragma unroll
        for (int i = 0; i < kPerLane; i += 2) {
          const uint2 low = fp8::Encode<kFormat>(octets[i], scale.inverse);
          const uint2 high = fp8::Encode<kFormat>(octets[i + 1], scale.inverse);
          uint8_t* to = shared.stages[at.stage].right + Swizzled(row, 2 * i + quarter);
          *reinterpret_cast<uint4*>(to) = {low.x, low.y, high.x, high.y};
        }
        if (quarter == 0) shared.scales[at.scales].right[PlaceOfColumn(row)] = scale.value;
        ptx::fence_proxy_async(ptx::space_shared);
        ptx::mbarrier_arrive(&shared.full[at.stage]);
      }
    }
  });
}

template <typename C, int kWarps, typename Scheduler>
__device__ void Quantize(Shared<C>& shared, const Scheduler& scheduler, const Source& source,
                         int warp) {
  if (source.x.type == Type::kBf16) {
    QuantizeFrom<C, kWarps, __nv_bfloat162>(shared, scheduler, source, warp);
  } else if (source.x.type == Type::kF16) {
    QuantizeFrom<C, kWarps, __half2>(shared, scheduler, source, warp);
  } else {
    QuantizeFrom<C, kWarps, float2>(shared, scheduler, source, warp);
  }
}

}  // namespace jaxbf16::gemm
