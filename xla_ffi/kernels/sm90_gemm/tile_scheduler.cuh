// The tile scheduler says which tiles a CTA computes, and in what order. Every warp runs it alone.
//
// A scheduler has `ForEachWorkTile` and `CoordOf`, and the flags kMGrouped and kKGrouped.
// blockIdx.y is the cluster, and blockIdx.x is the CTA's rank in it. Two CTAs that multicast wait
// for each other at every stage, so both must get the same work tiles: only `CoordOf` may differ.
#pragma once

#include <algorithm>

#include "kernels/sm90_gemm/plan.h"

namespace jaxbf16::gemm {

// A CTA's share of one tile. It has no coordinates, because the consumers seldom need them.
struct WorkTile {
  uint32_t index;
  int k_begin, k_end;  // These count blocks of K. Only a K-grouped GEMM can have an empty range.
  bool is_last;        // The CTA has no work after this.
};

struct TileCoord {
  int batch;
  int row, column;  // The tile's first row of A, and its first row of B.

  // Only an M-grouped GEMM sets these.
  int store_begin, store_end;  // The tile may store only the rows in this range.
  bool own_b;                  // The peer CTA has other columns, so B cannot be multicast.
};

// Divides numbers under 2^31 by a fixed divisor, with a multiplication and a shift.
class FastDivmod {
 public:
  FastDivmod() = default;
  explicit FastDivmod(uint32_t divisor) : divisor_(divisor), shift_(0) {
    while (uint64_t{1} << shift_ < divisor) ++shift_;
    multiplier_ = (uint64_t{1} << (31 + shift_)) / divisor + 1;
  }

  // Returns the quotient, and leaves the remainder in x.
  __device__ uint32_t Divmod(uint32_t& x) const {
    const uint32_t quotient = __umulhi(2 * x, multiplier_) >> shift_;
    x -= quotient * divisor_;
    return quotient;
  }

 private:
  uint32_t divisor_, shift_, multiplier_;
};

// Assigns the tiles of a batch of equal matrices to the clusters, round robin.
//
// The rasterization is swizzled, so that the tiles of one wave share their operands in L2. It
// crosses the result in passes that are `raster_swizzle` cluster tiles tall, a column at a time.
class DenseTileScheduler {
 public:
  static constexpr bool kMGrouped = false, kKGrouped = false;

  DenseTileScheduler() = default;
  DenseTileScheduler(const Plan& plan, const Problem& p)
      : multicast_(plan.multicast),
        last_split_(plan.splits - 1),
        k_blocks_per_split_(KBlocksPerSplit(p.k, plan)),
        k_blocks_(CeilDiv(p.k, kBlock)),
        tile_m_(kTileConfigs[plan.tile].m),
        tile_n_(kTileConfigs[plan.tile].n),
        tiles_n_(CeilDiv(plan.swap_ab ? p.m : p.n, tile_n_)) {
    const int cluster_tiles_m = CeilDiv(plan.swap_ab ? p.n : p.m, tile_m_ << multicast_);
    count_ = p.batch * cluster_tiles_m * tiles_n_;
    swizzle_ = std::min(plan.raster_swizzle, cluster_tiles_m);
    whole_passes_ = cluster_tiles_m / swizzle_;
    per_matrix_ = FastDivmod(cluster_tiles_m * tiles_n_);
    per_pass_ = FastDivmod(swizzle_ * tiles_n_);
    per_column_ = FastDivmod(swizzle_);
    per_partial_column_ = FastDivmod(std::max(cluster_tiles_m % swizzle_, 1));
  }

  __device__ WorkTile FirstWorkTile() const {
    const int split = multicast_ ? 0 : blockIdx.x, k_begin = split * k_blocks_per_split_;
    const int k_end = split == last_split_ ? k_blocks_ : k_begin + k_blocks_per_split_;
    return {blockIdx.y, k_begin, k_end, blockIdx.y + gridDim.y >= count_};
  }

  template <typename Visit>
  __device__ void ForEachWorkTile(Visit visit) const {
    const WorkTile first = FirstWorkTile();
    for (uint32_t index = first.index; index < count_; index += gridDim.y) {
      visit(WorkTile{index, first.k_begin, first.k_end, index + gridDim.y >= count_});
    }
  }

  __device__ TileCoord CoordOf(const WorkTile& work) const {
    uint32_t rest = work.index;
    const int batch = per_matrix_.Divmod(rest), pass = per_pass_.Divmod(rest);
    const int step =
        pass < whole_passes_ ? per_column_.Divmod(rest) : per_partial_column_.Divmod(rest);
    // Odd passes run backwards, so each starts on the part of B that the last one left in L2.
    const int n_index = pass % 2 ? tiles_n_ - 1 - step : step;
    const int cluster_m_index = pass * swizzle_ + rest;
    const int m_index = multicast_ ? 2 * cluster_m_index + blockIdx.x : cluster_m_index;
    return {batch, m_index * tile_m_, n_index * tile_n_};
  }

 private:
  uint32_t count_;
  int multicast_, last_split_, k_blocks_per_split_, k_blocks_;
  int tile_m_, tile_n_, tiles_n_, swizzle_, whole_passes_;
  FastDivmod per_matrix_, per_pass_, per_column_, per_partial_column_;
};

}  // namespace jaxbf16::gemm
