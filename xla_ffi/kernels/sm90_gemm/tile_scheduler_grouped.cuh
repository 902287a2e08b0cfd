// The schedulers of ragged products. Both read the table that the kernel before this one writes.
#pragma once

#include "kernels/common/groups.h"
#include "kernels/sm90_gemm/tile_scheduler.cuh"

namespace jaxbf16::gemm {

// Each group of the left operand's rows meets its own matrix of the right. A piece of a group is a
// tile's rows. Within a group, tiles go as `DenseScheduler`'s do.
//
// Where pairs leave one piece over, the two blocks take its tiles side by side, and share nothing.
// So pairs need an even number of tiles across.
class RowGroupScheduler {
 public:
  static constexpr bool kGroupsRows = true, kGroupsDepth = false;

  RowGroupScheduler() = default;
  RowGroupScheduler(const Plan& plan, const Problem& p)
      : groups_(p.groups),
        paired_(plan.paired),
        k_blocks_(CeilDiv(p.k, kBlock)),
        tile_rows_(kShapes[plan.shape].rows),
        tile_columns_(kShapes[plan.shape].columns),
        last_row_(std::max(p.m - tile_rows_, 0)),
        across_(CeilDiv(p.n, tile_columns_)),
        jobs_per_piece_(across_ >> paired_),
        band_(plan.band),
        per_piece_(jobs_per_piece_),
        per_band_(band_ * across_),
        per_group_(p.groups.examples) {}

  template <typename Visit>
  __device__ void ForEachJob(Visit visit) const {
    cudaGridDependencySynchronize();
    const uint32_t count = groups_.spans[groups_.grouped_spans()].first_piece * jobs_per_piece_;
    for (uint32_t index = blockIdx.y; index < count; index += gridDim.y) {
      visit(Job{index, 0, k_blocks_, index + gridDim.y >= count});
    }
  }

  // For a whole warp.
  __device__ Tile Locate(const Job& job) const {
    uint32_t rest = job.index, found = groups_.Find(per_piece_.Divide(rest));
    const Span span = groups_.spans[found];
    const uint32_t down = (groups_.spans[found + 1].first_piece - span.first_piece) >> paired_;
    rest = job.index - span.first_piece * jobs_per_piece_;

    // The jobs of a piece that pairs leave over come last. The others go in bands.
    const bool left_over = rest >= down * across_;
    uint32_t piece = 2 * down, across = 2 * (rest - down * across_) + blockIdx.x;
    if (!left_over) {
      const uint32_t band = per_band_.Divide(rest), height = min(band_, down - band * band_);
      across = band % 2 ? across_ - 1 - rest / height : rest / height;
      piece = ((band * band_ + rest % height) << paired_) + blockIdx.x;
    }
    const int first = span.first + piece * tile_rows_;
    // The copy engine is slow past the operand's end, so the last tiles start early instead.
    return {.batch = int(per_group_.Divide(found)),
            .row = min(first, last_row_),
            .column = int(across * tile_columns_),
            .kept_first = first,
            .kept_end = span.end,
            .apart = left_over};
  }

  // Calls `visit(first, end)` for the rows that are in no group.
  template <typename Visit>
  __device__ void ForEachRest(Visit visit) const {
    cudaGridDependencySynchronize();
#pragma unroll 1
    for (int i = groups_.grouped_spans(); i < groups_.size() - 1; ++i) {
      visit(groups_.spans[i].first, groups_.spans[i].end);
    }
  }

 private:
  Groups groups_;
  int paired_, k_blocks_, tile_rows_, tile_columns_, last_row_;
  uint32_t across_, jobs_per_piece_, band_;
  Divisor per_piece_, per_band_, per_group_;
};

// Each matrix of the result sums over one group's blocks of K. There may be none.
class DepthGroupScheduler {
 public:
  static constexpr bool kGroupsRows = false, kGroupsDepth = true;

  DepthGroupScheduler() = default;
  DepthGroupScheduler(const Plan& plan, const Problem& p) : groups_(p.groups), tiles_(plan, p) {}

  template <typename Visit>
  __device__ void ForEachJob(Visit visit) const {
    cudaGridDependencySynchronize();
    tiles_.ForEachJob([&](const Job& job) {
      const Span* spans = groups_.spans + tiles_.Locate(job).batch * groups_.examples;
      visit(Job{job.index, spans[0].first_piece, spans[groups_.examples].first_piece, job.is_last});
    });
  }

  __device__ Tile Locate(const Job& job) const { return tiles_.Locate(job); }

 private:
  Groups groups_;
  DenseScheduler tiles_;
};

}  // namespace jaxbf16::gemm
