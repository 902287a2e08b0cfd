// The tile schedulers of the GEMM for a few tokens. They have `MatricesOf` too.
//
// Each sees one weight, in which all the weights of the launch have whole slices of 64 rows.
#pragma once

#include "kernels/sm90_gemm/tile_scheduler.cuh"

namespace jaxbf16::gemm {

// A tile's number within its weight, and its matrices in the stacks of weights and of results. Its
// matrix of x is the `batch` that `CoordOf` gives.
struct Matrices {
  int tile, of_weight, of_result;
};

struct OneMatrixScheduler : DenseTileScheduler {
  using DenseTileScheduler::DenseTileScheduler;

  __device__ Matrices MatricesOf(const WorkTile& work) const { return {int(work.index), 0, 0}; }
};

// For a layer of experts, with no split-K. Each choice multiplies one row by its own expert.
//
// Choices vary fastest, so that two with one expert read it at about the same time.
class ChoiceScheduler {
 public:
  ChoiceScheduler() = default;
  ChoiceScheduler(const Plan& plan, const Problem& p, const Routing& routing)
      : experts_(routing.experts),
        expert_count_(routing.count),
        count_(p.batch * CeilDiv(p.n, kTileConfigs[plan.tile].m)),
        k_blocks_(CeilDiv(p.k, kBlock)),
        per_tile_(p.batch),
        per_row_(routing.choices_per_row) {}

  // Unlike those that `ForEachWorkTile` visits, this may belong to an invalid choice.
  __device__ WorkTile FirstWorkTile() const { return {blockIdx.y, 0, k_blocks_}; }

  template <typename Visit>
  __device__ void ForEachWorkTile(Visit visit) const {
    for (WorkTile work = FirstWorkTile(); count_ > work.index; work.index += gridDim.y) {
      if (MatricesOf(work).of_weight >= 0) visit(work);
    }
  }

  __device__ TileCoord CoordOf(const WorkTile& work) const {
    uint32_t choice = work.index;
    per_tile_.Divmod(choice);
    return {int(per_row_.Divmod(choice))};
  }

  // The weight of an invalid choice is negative.
  __device__ Matrices MatricesOf(const WorkTile& work) const {
    uint32_t choice = work.index;
    const int tile = per_tile_.Divmod(choice), expert = __ldg(experts_ + choice);
    return {tile, expert < expert_count_ ? expert : -1, int(choice)};
  }

 private:
  const int32_t* experts_;
  int expert_count_;
  uint32_t count_;
  int k_blocks_;
  FastDivmod per_tile_, per_row_;
};

}  // namespace jaxbf16::gemm
