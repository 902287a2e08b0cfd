#include "kernels/common/groups.h"

namespace jaxbf16 {
namespace {

constexpr int kWarp = 32, kMostWarps = 8;

// Calls `visit(i, before, after)` with the running sum of `term(i)`, for each i under `count`.
template <typename Term, typename Visit>
__device__ void ScanInWarp(int count, Term term, Visit visit) {
  const int lane = threadIdx.x % kWarp;
  int64_t carried = 0;
  for (int i = lane; i - lane < count; i += kWarp) {
    const int64_t own = i < count ? term(i) : 0;
    int64_t sum = own;
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const int64_t lower = __shfl_up_sync(~0u, sum, distance);
      if (lane >= distance) sum += lower;
    }
    sum += carried;
    if (i < count) visit(i, sum - own, sum);
    carried = __shfl_sync(~0u, sum, kWarp - 1);
  }
}

__global__ void TabulateKernel(Groups table, const int32_t* sizes, int rows, int piece_length) {
  cudaTriggerProgrammaticLaunchCompletion();

  // A warp finds the rows of one example's groups. A last term of `rows` takes in what they leave.
  const int examples = table.examples, groups = table.groups;
  for (int example = threadIdx.x / kWarp; example < examples; example += blockDim.x / kWarp) {
    const int32_t* own = sizes + example * groups;
    const auto row = [&](int64_t sum) { return example * rows + int(min(sum, int64_t{rows})); };
    ScanInWarp(
        groups + 1, [&](int group) { return group < groups ? max(own[group], 0) : rows; },
        [&](int group, int64_t before, int64_t after) {
          table.spans[group * examples + example] = {row(before), row(after)};
        });
  }
  if (threadIdx.x == 0) table.spans[table.size() - 1] = {};
  __syncthreads();

  // One warp counts the pieces, through all the spans.
  if (threadIdx.x >= kWarp) return;
  const auto pieces = [&](int i) {
    return (table.spans[i].end - table.spans[i].first + piece_length - 1) / piece_length;
  };
  ScanInWarp(table.size(), pieces,
             [&](int i, int64_t before, int64_t) { table.spans[i].first_piece = before; });
}

}  // namespace

cudaError_t Tabulate(const Groups& groups, const int32_t* sizes, int rows, int piece_length,
                     cudaStream_t stream) {
  const int threads = kWarp * min(groups.examples, kMostWarps);
  TabulateKernel<<<1, threads, 0, stream>>>(groups, sizes, rows, piece_length);
  return cudaGetLastError();
}

}  // namespace jaxbf16
