// Which tiles a thread block computes, and in which order. Each of its warps asks for itself.
//
// A scheduler offers `ForEachJob` and `Locate`, and says which axis it groups, if any.
// blockIdx.y numbers the clusters, and blockIdx.x the blocks of one. The blocks of a pair wait for
// each other at every stage, so both must get the same jobs: only `Locate` may tell them apart.
#pragma once

#include <algorithm>

#include "kernels/sm90_gemm/plan.h"

namespace jaxbf16::gemm {

// A block's share of one tile. The warps that multiply seldom need to know where that is.
struct Job {
  uint32_t index;
  int k_begin, k_end;  // In blocks of 128. Only a group of K can be empty.
  bool is_last;        // Of this block.
};

struct Tile {
  int batch;
  int row, column;  // The first row of the left operand, and of the right.

  // Where rows are grouped.
  int kept_first, kept_end;  // The rows that may be stored.
  bool apart;                // The other block of the pair has other columns.
};

// Divides numbers under 2^31 by a multiplication.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(uint32_t value) : value_(value), shift_(0) {
    while (uint64_t{1} << shift_ < value) ++shift_;
    multiplier_ = (uint64_t{1} << (31 + shift_)) / value + 1;
  }

  // Gives the quotient, and leaves the remainder.
  __device__ uint32_t Divide(uint32_t& x) const {
    const uint32_t quotient = __umulhi(2 * x, multiplier_) >> shift_;
    x -= quotient * value_;
    return quotient;
  }

 private:
  uint32_t value_, shift_, multiplier_;
};

// Deals the tiles of a batch of equal matrices to the clusters in turn. Those in work at one time
// are near each other, so that they find their operands in L2.
class DenseScheduler {
 public:
  static constexpr bool kGroupsRows = false, kGroupsDepth = false;

  DenseScheduler() = default;
  DenseScheduler(const Plan& plan, const Problem& p)
      : paired_(plan.paired),
        last_part_(plan.splits - 1),
        part_blocks_(BlocksPerPart(p.k, plan)),
        k_blocks_(CeilDiv(p.k, kBlock)),
        tile_rows_(kShapes[plan.shape].rows),
        tile_columns_(kShapes[plan.shape].columns),
        across_(CeilDiv(plan.swapped ? p.m : p.n, tile_columns_)) {
    const int down = CeilDiv(plan.swapped ? p.n : p.m, tile_rows_ << paired_);
    count_ = p.batch * down * across_;
    band_ = std::min(plan.band, down);
    whole_bands_ = down / band_;
    per_matrix_ = Divisor(down * across_);
    per_band_ = Divisor(band_ * across_);
    per_column_ = Divisor(band_);
    per_last_column_ = Divisor(std::max(down % band_, 1));
  }

  template <typename Visit>
  __device__ void ForEachJob(Visit visit) const {
    const int part = paired_ ? 0 : blockIdx.x, k_begin = part * part_blocks_;
    const int k_end = part == last_part_ ? k_blocks_ : k_begin + part_blocks_;
    for (uint32_t index = blockIdx.y; index < count_; index += gridDim.y) {
      visit(Job{index, k_begin, k_end, index + gridDim.y >= count_});
    }
  }

  __device__ Tile Locate(const Job& job) const {
    uint32_t rest = job.index;
    const int batch = per_matrix_.Divide(rest), band = per_band_.Divide(rest);
    const int step = band < whole_bands_ ? per_column_.Divide(rest) : per_last_column_.Divide(rest);
    const int across = band % 2 ? across_ - 1 - step : step;  // Turn where the last band ended.
    const int in_turn = band * band_ + rest, down = paired_ ? 2 * in_turn + blockIdx.x : in_turn;
    return {batch, down * tile_rows_, across * tile_columns_};
  }

 private:
  uint32_t count_;
  int paired_, last_part_, part_blocks_, k_blocks_;
  int tile_rows_, tile_columns_, across_, band_, whole_bands_;
  Divisor per_matrix_, per_band_, per_column_, per_last_column_;
};

}  // namespace jaxbf16::gemm
