// A stable counting sort of the choices by expert. Each warp of the grid has a run of the choices.
#include <algorithm>
#include <cub/block/block_scan.cuh>

#include "kernels/experts/experts.h"

namespace jaxbf16::experts {
namespace {

constexpr int kWarp = 32, kWarps = 8, kThreads = kWarps * kWarp;
constexpr int kChoicesPerCta = 1024;  // With fewer, another CTA costs more than it saves.

// Calls `visit(choice, expert)` with all lanes, for the choices of this warp. The expert is -1 for
// an invalid choice, and the choice is -1 past the last.
template <typename Visit>
__device__ void ForEachChoice(const Choices& choices, Visit visit) {
  const int total = choices.tokens * choices.per_token;
  const int steps = CeilDiv(total, gridDim.x * kThreads);
  const int64_t first = int64_t{blockIdx.x * kWarps + threadIdx.x / kWarp} * steps * kWarp;
#pragma unroll 4
  for (int step = 0; step < steps; ++step) {
    const int64_t choice = first + step * kWarp + threadIdx.x % kWarp;
    const int expert = choice < total ? __ldg(choices.experts + choice) : -1;
    visit(choice < total ? int(choice) : -1, expert >= 0 && expert < choices.count ? expert : -1);
  }
}

// Counts each expert's choices in this CTA, and marks every row as padding.
__global__ void __launch_bounds__(kThreads)
    CountKernel(Choices choices, Sorted sorted, int32_t* counts_by_cta) {
  __shared__ int counts[kMaxExperts];
  for (int e = threadIdx.x; e < choices.count; e += kThreads) counts[e] = 0;
  __syncthreads();
  ForEachChoice(choices, [&](int, int expert) {
    if (expert >= 0) atomicAdd(&counts[expert], 1);
  });
  for (int i = blockIdx.x * kThreads + threadIdx.x; i < sorted.rows / 4;
       i += gridDim.x * kThreads) {
    reinterpret_cast<int4*>(sorted.choice_of_row)[i] = {-1, -1, -1, -1};
    reinterpret_cast<int4*>(sorted.token_of_row)[i] = {-1, -1, -1, -1};
  }
  __syncthreads();
  for (int e = threadIdx.x; e < choices.count; e += kThreads) {
    counts_by_cta[blockIdx.x * choices.count + e] = counts[e];
  }
}

__global__ void __launch_bounds__(kThreads)
    PlaceKernel(Choices choices, Sorted sorted, const int32_t* __restrict__ counts_by_cta) {
  using Scan = cub::BlockScan<int, kThreads>;
  __shared__ Scan::TempStorage scan;
  __shared__ int next_row[kWarps][kMaxExperts];

  // Each warp counts its own choices.
  int* const own = next_row[threadIdx.x / kWarp];
  const int lane = threadIdx.x % kWarp;
  for (int e = lane; e < choices.count; e += kWarp) own[e] = 0;
  __syncwarp();
  ForEachChoice(choices, [&](int, int expert) {
    if (expert >= 0) atomicAdd(&own[expert], 1);
  });
  __syncthreads();

  // Each thread turns an expert's counts into the first row of each warp.
  int tiles_before = 0;
  for (int e = threadIdx.x; e - int(threadIdx.x) < choices.count; e += kThreads) {
    int size = 0, in_earlier_ctas = 0;
#pragma unroll 16
    for (int cta = 0; cta < (e < choices.count ? gridDim.x : 0); ++cta) {
      if (cta == blockIdx.x) in_earlier_ctas = size;
      size += counts_by_cta[cta * choices.count + e];
    }
    int first_tile, tiles;
    Scan(scan).ExclusiveSum(int(CeilDiv(size, kBlock)), first_tile, tiles);
    first_tile += tiles_before, tiles_before += tiles;
    if (e < choices.count) {
      const int begin = first_tile * kBlock;
      if (blockIdx.x == 0) sorted.spans[e] = {begin, begin + size, first_tile};
      int row = begin + in_earlier_ctas;
      for (auto& of_warp : next_row) {
        const int count = of_warp[e];
        of_warp[e] = row, row += count;
      }
    }
    __syncthreads();
  }
  if (blockIdx.x == 0 && threadIdx.x < 2) {
    sorted.spans[choices.count + threadIdx.x] = {0, 0, tiles_before};
  }

  // Lanes that have the same expert take its next rows, in order.
  ForEachChoice(choices, [&](int choice, int expert) {
    const uint32_t peers = __match_any_sync(~0u, expert);
    const int row = expert < 0 ? -1 : own[expert] + __popc(peers & ((1u << lane) - 1));
    __syncwarp();
    if (choice >= 0) sorted.row_of_choice[choice] = row;
    if (expert >= 0) {
      sorted.choice_of_row[row] = choice, sorted.token_of_row[row] = choice / choices.per_token;
      if (peers >> lane == 1) own[expert] = row + 1;
    }
    __syncwarp();
  });
}

}  // namespace

cudaError_t LaunchSort(const Choices& choices, const Sorted& sorted, int32_t* scratch,
                       cudaStream_t stream) {
  const int ctas =
      std::min<int>(CeilDiv(choices.tokens * choices.per_token, kChoicesPerCta), kMaxSortCtas);
  CountKernel<<<ctas, kThreads, 0, stream>>>(choices, sorted, scratch);
  PlaceKernel<<<ctas, kThreads, 0, stream>>>(choices, sorted, scratch);
  return cudaGetLastError();
}

}  // namespace jaxbf16::experts
