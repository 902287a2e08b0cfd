// The table that tells grouped kernels which rows each group has. It is built on the device, so the
// host never sees the group sizes.
#pragma once

#include "kernels/common/blocks.h"

namespace jaxbf16 {

// The rows of one group in one example. They are cut into row tiles of one height, of which the
// last may be partial.
struct GroupSpan {
  int32_t begin, end;
  int32_t first_tile;  // This is the number of row tiles in all earlier spans.
};

// The table has group 0's span in each example, then group 1's, and so on. Next come the rows past
// each example's last group. The last span is empty, and its `first_tile` is the total.
struct GroupTable {
  GroupSpan* spans = nullptr;
  int32_t examples, groups;

  __host__ __device__ int grouped_spans() const { return examples * groups; }
  __host__ __device__ int size() const { return grouped_spans() + examples + 1; }

#ifdef __CUDACC__
  // Returns the span that has a row tile, or the last span if none has. A whole warp must call
  // this, because its lanes do a 32-ary search together.
  __device__ int FindSpan(int row_tile) const {
    const int lane = threadIdx.x % 32;
    int low = 0;
    for (int shift = (31 - __clz(size() - 1)) / 5 * 5; shift >= 0; shift -= 5) {
      const uint32_t probe = low + (uint32_t(lane) << shift);
      const bool reached = probe < uint32_t(size()) && spans[probe].first_tile <= row_tile;
      low += (__popc(__ballot_sync(~0u, reached)) - 1) << shift;
    }
    return low;
  }
#endif
};

// Returns the most row tiles that any group sizes can make, when each example has `rows` rows.
inline int64_t MaxRowTiles(int64_t examples, int64_t groups, int64_t rows, int64_t tile_rows) {
  const int64_t rounded_up = (rows + (groups + 1) * (tile_rows - 1)) / tile_rows;
  return examples * (rows < rounded_up ? rows : rounded_up);
}

// Fills the table from sizes[examples, groups], where each example has `rows` rows. A negative size
// counts as zero, and no group goes past its example's last row. The next kernel in the stream may
// overlap this one, by programmatic dependent launch.
cudaError_t BuildGroupTable(const GroupTable& table, const int32_t* sizes, int rows, int tile_rows,
                            cudaStream_t stream);

}  // namespace jaxbf16
