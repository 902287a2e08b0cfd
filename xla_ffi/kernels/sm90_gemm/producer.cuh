// The warp that fills the ring with one operand.
#pragma once

#include <cuda.h>

#include "kernels/sm90_gemm/producer_scales.cuh"
#include "kernels/sm90_gemm/tile_scheduler.cuh"

namespace jaxbf16::gemm {

// The copy engine is slow to fill rows with zeros. So the last box of an operand has just the rows
// that are left. The stage's other rows stay stale, and their sums are dropped.
struct Boxes {
  CUtensorMap whole, last;

  __device__ void Prefetch() const { PrefetchTensorMap(&whole), PrefetchTensorMap(&last); }
};

inline constexpr uint32_t kArrivalsPerLoader = kWarp + 1;

// The copy engine brings the values: it swizzles them, and fills the end of K with zeros.
// If `shares`, the two blocks of a cluster each bring half of the values to both.
template <typename C, bool kLeft, typename Scheduler>
__device__ void Load(Shared<C>& shared, const Scheduler& scheduler, const Boxes& boxes,
                     const Side& side, bool shares) {
  constexpr int kRows = kLeft ? C::kRows : C::kColumns;
  const int box = shares ? kRows / 2 : kRows, own = shares ? blockIdx.x * box : 0;
  ScaleLoader<C, kLeft>::Prepare(shared);
  if (side.late) cudaGridDependencySynchronize();

  Position<C> at;
  scheduler.ForEachJob([&](const Job& job) {
    const Tile tile = scheduler.Locate(job);
    const bool batched = !Scheduler::kGroupsDepth && !(Scheduler::kGroupsRows && kLeft);
    const int batch = batched ? tile.batch : 0;
    const int first = kLeft ? tile.row : tile.column;
    const uint32_t bytes = max(0, min(side.rows - first, kRows)) * kBlock;
    const int own_rows = side.rows - first - own;
    const CUtensorMap* map = own_rows >= box ? &boxes.whole : &boxes.last;
    const float* from =
        side.scales + batch * side.batch_stride + int64_t{job.k_begin} * side.k_stride;
    ScaleLoader<C, kLeft> scales(side, first);

#pragma unroll 1
    for (int k = job.k_begin; k < job.k_end; ++k, from += side.k_stride, at.Advance()) {
      uint64_t& full = shared.full[at.stage];
      scales.Fetch(from, side, job.k_end - k);
      Await(shared.empty[at.stage], at.parity ^ 1);
      if (ElectOne()) {
        auto& stage = shared.stages[at.stage];
        uint8_t* to = (kLeft ? stage.left : stage.right) + own * kBlock;
        const int32_t corner[] = {k * kBlock, first + own, batch};
        ArriveExpecting(full, bytes);
        if (Scheduler::kGroupsRows && shares && tile.apart) {
          // The other block has other columns, so this one brings both of its own halves.
          for (int row = first; row < min(first + kRows, side.rows); row += box) {
            const int32_t half[] = {k * kBlock, row, batch};
            ptx::cp_async_bulk_tensor(
                ptx::space_cluster, ptx::space_global, stage.right + (row - first) * kBlock,
                side.rows - row >= box ? &boxes.whole : &boxes.last, half, &full);
          }
        } else if (own_rows > 0 && shares) {
          ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, to, map, corner, &full,
                                    uint16_t{0b11});
        } else if (own_rows > 0) {
          ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, to, map, corner, &full);
        }
      }
      auto& slot = shared.scales[at.scales];
      scales.Deliver(from, kLeft ? slot.left : slot.right, full);
    }
  });
  AwaitCopies();
}

// A product with few rows in a takes a few microseconds, and a loader needs most of one to start.
// So the kernel's first instructions ask L2 for the head of the block's first tile of b, and for
// the block's share of a. A wrong guess costs only time.
struct HeadStart {
  const uint8_t *a, *b;
  uint32_t a_bytes = 0, b_bytes = 0;
  uint32_t row_bytes, tile_bytes, part_bytes;  // From one to the next, in b.

  template <uint32_t kRowsOfB>
  __device__ void Prefetch() const {
    constexpr uint32_t kLine = 128, kLinesPerRow = 256 / kRowsOfB;
    const uint32_t thread = threadIdx.x;
    if (thread >= kWarpgroup) return;
#pragma unroll
    for (uint32_t line : {thread, thread + kWarpgroup}) {
      const uint32_t in_b = blockIdx.y * tile_bytes + blockIdx.x * part_bytes +
                            line / kLinesPerRow * row_bytes + line % kLinesPerRow * kLine;
      if (in_b < b_bytes) PrefetchLine(b + in_b);
    }
    const uint32_t in_a = ((blockIdx.y * gridDim.x + blockIdx.x) * kWarpgroup + thread) * kLine;
    if (in_a < a_bytes) PrefetchLine(a + in_a);
  }
};

}  // namespace jaxbf16::gemm
