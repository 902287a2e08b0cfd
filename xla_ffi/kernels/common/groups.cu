#include "kernels/common/groups.h"

namespace jaxbf16 {
namespace {

constexpr int kWarp = 32, kMaxWarps = 8;

// A prefix sum by one warp. For each i under `count`, it calls `visit(i, before, after)` with the
// sums of the terms before and after `term(i)` is added.
template <typename Term, typename Visit>
__device__ void WarpScan(int count, Term term, Visit visit) {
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

__global__ void GroupTableKernel(GroupTable table, const int32_t* sizes, int rows, int tile_rows) {
  cudaTriggerProgrammaticLaunchCompletion();

  // Each warp scans the sizes of one example. An extra term of `rows` makes a span of whatever rows
  // the groups leave over.
  const int examples = table.examples, groups = table.groups;
  for (int example = threadIdx.x / kWarp; example < examples; example += blockDim.x / kWarp) {
    const int32_t* own = sizes + example * groups;
    const auto row = [&](int64_t sum) { return example * rows + int(min(sum, int64_t{rows})); };
    WarpScan(
        groups + 1, [&](int group) { return group < groups ? max(own[group], 0) : rows; },
        [&](int group, int64_t before, int64_t after) {
          table.spans[group * examples + example] = {row(before), row(after)};
        });
  }
  if (threadIdx.x == 0) table.spans[table.size() - 1] = {};
  __syncthreads();

  // One warp then scans the number of row tiles, through all the spans.
  if (threadIdx.x >= kWarp) return;
  const auto row_tiles = [&](int i) {
    return (table.spans[i].end - table.spans[i].begin + tile_rows - 1) / tile_rows;
  };
  WarpScan(table.size(), row_tiles,
           [&](int i, int64_t before, int64_t) { table.spans[i].first_tile = before; });
}

}  // namespace

cudaError_t BuildGroupTable(const GroupTable& table, const int32_t* sizes, int rows, int tile_rows,
                            cudaStream_t stream) {
  const int threads = kWarp * min(table.examples, kMaxWarps);
  GroupTableKernel<<<1, threads, 0, stream>>>(table, sizes, rows, tile_rows);
  return cudaGetLastError();
}

}  // namespace jaxbf16
