// The groups of rows of a ragged product, in a table that kernels read. Sizes stay on the device.
#pragma once

#include "kernels/common/blocks.h"

namespace jaxbf16 {

// The rows of one group of one example. They are cut into pieces of one length, the last one short.
struct Span {
  int32_t first, end;
  int32_t first_piece;  // Counts those of the spans before.
};

// The spans of group 0 in each example, then of group 1, and so on. Then the rows past each
// example's last group, and then one empty span, which ends the count of pieces.
struct Groups {
  Span* spans = nullptr;
  int32_t examples, groups;

  __host__ __device__ int grouped_spans() const { return examples * groups; }
  __host__ __device__ int size() const { return grouped_spans() + examples + 1; }

#ifdef __CUDACC__
  // The span that has a piece, or else the last. A whole warp searches, 32 ways at a time.
  __device__ int Find(int piece) const {
    const int lane = threadIdx.x % 32;
    int low = 0;
    for (int shift = (31 - __clz(size() - 1)) / 5 * 5; shift >= 0; shift -= 5) {
      const uint32_t own = low + (uint32_t(lane) << shift);
      const bool reached = own < uint32_t(size()) && spans[own].first_piece <= piece;
      low += (__popc(__ballot_sync(~0u, reached)) - 1) << shift;
    }
    return low;
  }
#endif
};

// The most pieces that `rows` rows of each example make.
inline int64_t MostPieces(int64_t examples, int64_t groups, int64_t rows, int64_t length) {
  const int64_t rounded_up = (rows + (groups + 1) * (length - 1)) / length;
  return examples * (rows < rounded_up ? rows : rounded_up);
}

// Fills the table from sizes[examples, groups], for examples of `rows` rows. A negative size counts
// as zero, and a group ends at the example's last row at the latest. The stream's next kernel may
// start at once.
cudaError_t Tabulate(const Groups& groups, const int32_t* sizes, int rows, int piece_length,
                     cudaStream_t stream);

}  // namespace jaxbf16
