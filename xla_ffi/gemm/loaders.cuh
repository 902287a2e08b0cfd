// The warps that fill the ring: one for the values, and one for the scales.
#pragma once

#include <cuda.h>

#include "ring.cuh"
#include "scheduler.cuh"

namespace jaxbf16::gemm {

struct Side {
  uint64_t policy;
  const float* scales;
  int64_t batch_stride;
  int row_stride, k_stride;
  int row_shift;  // log2 of the rows that share a scale.
  int rows;

  // Rows past the edge read the last one's scale. Their results are dropped.
  __device__ uint32_t ScaleOffset(int row) const {
    return (min(row, rows - 1) >> row_shift) * row_stride;
  }
  __device__ const float* FirstScales(const Tile& tile, const Job& job) const {
    return scales + tile.batch * batch_stride + int64_t{job.k_begin} * k_stride;
  }
};

inline constexpr uint32_t kArrivalsPerLoader = kWarp + 1;

// The copy engine brings the values: it swizzles them, and fills what is past an edge with zeros.
// The lanes bring the scales, for they need no alignment, and so any number of rows will do.
// If `shares`, the two blocks of a cluster each bring half of the values to both.
template <typename S, bool kLeft, typename Scheduler>
__device__ void Load(Shared<S>& shared, const Scheduler& scheduler, const CUtensorMap& values,
                     const Side& side, bool shares) {
  uint64_t policy = side.policy;
  constexpr uint32_t kRows = kLeft ? S::kRows : S::kColumns;
  constexpr int kSpacing = kLeft ? 1 : S::kColumnsPerScale, kScales = kRows / kSpacing;
  constexpr int kPerLane = CeilDiv(kScales, kWarp);
  const int lane = threadIdx.x % kWarp;
  const int place = kLeft              ? Scales<S>::PlaceOfRow(lane)
                    : S::kColumnScales ? Scales<S>::PlaceOfColumn(lane)
                                       : lane;
  const int half = blockIdx.x % 2 * (kRows / 2);
  Position<S> at;
  [[maybe_unused]] int t = 0;
  scheduler.ForEachJob([&](const Job& job) {
    const Tile tile = scheduler.Locate(job);
    const int rotation =
        kRows <= 128 && (policy & 1) ? blockIdx.y * 5 % (job.k_end - job.k_begin) : 0;
    const int first = kLeft ? tile.row : tile.column;
    const float* from = side.FirstScales(tile, job);
    uint32_t offsets[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      offsets[i] = Kept(side.ScaleOffset(first + (i * kWarp + lane) * kSpacing));
    }
#pragma unroll 1
    for (int kk = job.k_begin; kk < job.k_end; ++kk, from += side.k_stride, at.Advance()) {
      int k = kk;
      const float* from0 = from;
      if (S::kColumns <= 64) {
        k += rotation;
        if (k >= job.k_end) k -= job.k_end - job.k_begin;
        from0 += (k - kk) * side.k_stride;
      }
      uint8_t* to = kLeft ? shared.stages[at.stage].left : shared.stages[at.stage].right;
      uint64_t* full = &shared.full[at.stage];
      if (S::kMode & 32)
        AwaitIdly(shared.empty[at.stage], at.parity ^ 1);
      else
        Await(shared.empty[at.stage], at.parity ^ 1);
      if (ElectOne()) {
        ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, full,
                                       uint32_t{kRows * kBlock});
        if (shares) {
          asm volatile(
              "cp.async.bulk.tensor.3d.shared::cluster.global.tile.mbarrier::complete_tx::bytes."
              "multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(
                  SharedAddress(to + half * kBlock)),
              "l"(&values), "r"(k * kBlock), "r"(first + half), "r"(tile.batch),
              "r"(SharedAddress(full)), "h"(uint16_t{3}), "l"(policy & ~1ull)
              : "memory");
        } else {
          asm volatile(
              "cp.async.bulk.tensor.3d.shared::cluster.global.tile.mbarrier::complete_tx::bytes.L2:"
              ":cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(SharedAddress(to)),
              "l"(&values), "r"(k * kBlock), "r"(first), "r"(tile.batch), "r"(SharedAddress(full)),
              "l"(policy & ~1ull)
              : "memory");
        }
      }
      if (kLeft) {
        TRACE(2, t);
        ++t;
      }
      float* scales = kLeft ? shared.scales[at.scales].left : shared.scales[at.scales].right;
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        const float* scale = from0 + offsets[i];
        if (lane < kScales) CopyAsync(scales + i * kWarp + place, scale);
      }
      ptx::cp_async_mbarrier_arrive_noinc(full);
    }
  });
  AwaitCopies();
}

}  // namespace jaxbf16::gemm
