// The kernel behind `monitor`. It quantizes a tile in registers, decodes it again, and stores only
// the totals of each block.
//
// A line is a row of the tile for 1x128 blocks, and a column for the others. Sixteen threads each
// hold a part of it, and one thread then adds the parts in a fixed order.
#include "kernels/quantize/measure.h"
#include "kernels/quantize/tile.cuh"

namespace jaxbf16::quantize {
namespace {

constexpr int kParts = kFragmentsPerSide, kLineWarps = kBlock / kWarp;
constexpr int kCountBits = 10, kCountMask = (1 << kCountBits) - 1;
static_assert(kBlock <= kCountMask, "a line's counts must fit their fields");

// The sums of squares are in units of the block's scale.
struct alignas(16) Part {
  float amax, error, norm;
  uint32_t counts;  // From the lowest field up: nonzero, underflow and nonfinite.
};

// The odd strides keep both the writers and the readers free of bank conflicts.
constexpr int kSlotStride = kParts + 1, kSlots = kFragment * kSlotStride + 1;
__device__ int SlotOf(int line) { return line % kFragment * kSlotStride + line / kFragment; }

struct MeasureStorage {
  union {
    uint32_t part_amax[kParts][kBlock + 4];
    Part parts[kParts][kSlots];
  };
  uint32_t line_amax[kBlock], warp_amax[kLineWarps];
  float warp_totals[kLineWarps][kTotals];
};

template <__nv_fp8_interpretation_t kFormat>
__device__ void Accumulate(float2 x, float inverse, Part& part) {
  const float2 scaled = {MultiplyFlushed(x.x, inverse), MultiplyFlushed(x.y, inverse)};
  const auto bytes = __nv_cvt_float2_to_fp8x2(scaled, __NV_SATFINITE, kFormat);
  const float2 rounded = Widen(__half2(__nv_cvt_fp8x2_to_halfraw2(bytes, kFormat)));
  const auto add = [&](float value, float exact, float decoded) {
    const float magnitude = fabsf(value), error = exact - decoded;
    const bool is_finite = magnitude <= FLT_MAX, is_zero = magnitude < FLT_MIN;
    if (is_finite && !is_zero) part.amax = fmaxf(part.amax, magnitude);
    part.error = fmaf(error, error, part.error), part.norm = fmaf(exact, exact, part.norm);
    if (!is_zero) part.counts += decoded == 0 ? 1 + (1 << kCountBits) : 1;
    if (!is_finite) part.counts += 1 << 2 * kCountBits;
  };
  add(x.x, scaled.x, rounded.x), add(x.y, scaled.y, rounded.y);
}

__device__ float Merge(int total, float a, float b) { return total == kAmax ? fmaxf(a, b) : a + b; }

// Brings the sums of squares to units of amax, and writes one block's totals.
__device__ void StoreTotals(float (&totals)[kTotals], float inverse, Totals out, int64_t index) {
  const float amax = totals[kAmax] * inverse;  // This is NaN for a block that holds inf or NaN.
  for (const int total : {kError, kNorm}) {
    totals[total] = amax > 0 ? __fdividef(totals[total], amax * amax) : 0;
  }
#pragma unroll
  for (int total = 0; total < kTotals; ++total)
    out.data[total * out.stride + index] = totals[total];
}

// Every thread of the CTA must call this.
template <__nv_fp8_interpretation_t kFormat, bool kByRow, typename Pair>
__device__ __forceinline__ void MeasureTile(const Problem& p, const Tile& tile, Totals out,
                                            const Vec8<Pair> (&fragment)[kFragment],
                                            MeasureStorage& smem) {
  const int thread_row = threadIdx.x / kParts, thread_column = threadIdx.x % kParts;
  const int first_line = (kByRow ? thread_row : thread_column) * kFragment;
  const int part = kByRow ? thread_column : thread_row;
  const bool owns_line = threadIdx.x < kBlock, is_tile = out.blocking == Blocking::kTile;

  // The amax of each line, and of each warp's lines.
  uint32_t* maxima = &smem.part_amax[part][first_line];
  kByRow ? WriteRowAmax(fragment, maxima) : WriteColumnAmax(fragment, maxima);
  __syncthreads();
  if (owns_line) {
    uint32_t amax = 0;
#pragma unroll
    for (int i = 0; i < kParts; ++i) amax = max(amax, smem.part_amax[i][threadIdx.x]);
    smem.line_amax[threadIdx.x] = amax;
    amax = __reduce_max_sync(~0u, amax);
    if (threadIdx.x % kWarp == 0) smem.warp_amax[threadIdx.x / kWarp] = amax;
  }
  __syncthreads();
  const uint32_t* of_warps = smem.warp_amax;
  const uint32_t tile_amax = max(max(of_warps[0], of_warps[1]), max(of_warps[2], of_warps[3]));
  const auto inverse_of = [&](int line) {
    return ScaleFor<kFormat>(is_tile ? tile_amax : smem.line_amax[line], p.power_of_two).inverse;
  };

  // Each thread measures its part of eight lines.
#pragma unroll
  for (int line = 0; line < kFragment; ++line) {
    const auto at = [&](int along) {
      const int i = kByRow ? line : along, j = kByRow ? along : line;
      const float2 pair = Widen(fragment[i].pairs[j / 2]);
      return j % 2 ? pair.y : pair.x;
    };
    const float inverse = inverse_of(first_line + line);
    Part own = {};
#pragma unroll
    for (int along = 0; along < kFragment; along += 2) {
      Accumulate<kFormat>({at(along), at(along + 1)}, inverse, own);
    }
    smem.parts[part][SlotOf(first_line + line)] = own;
  }
  __syncthreads();

  // Each line's owner adds its parts. For a 128x128 block, the lines are then added too.
  const int64_t row_tiles = tile.grid.row_tiles, column_tiles = tile.grid.column_tiles;
  float totals[kTotals], inverse;
  if (owns_line) {
    Part sum = {};
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      const Part own = smem.parts[i][SlotOf(threadIdx.x)];
      sum = {fmaxf(sum.amax, own.amax), sum.error + own.error, sum.norm + own.norm,
             sum.counts + own.counts};
    }
    totals[kAmax] = sum.amax, totals[kError] = sum.error, totals[kNorm] = sum.norm;
#pragma unroll
    for (int i = 0; i < 3; ++i) totals[kNonzero + i] = sum.counts >> i * kCountBits & kCountMask;
    inverse = inverse_of(threadIdx.x);

    const int64_t line = (kByRow ? tile.top : tile.column_tile * kBlock) + threadIdx.x;
    const int64_t lines = kByRow ? p.rows : p.columns;
    const int64_t block = kByRow ? tile.matrix * column_tiles + tile.column_tile
                                 : tile.matrix * row_tiles + tile.row_tile;
    if (!is_tile && line < lines) StoreTotals(totals, inverse, out, block * lines + line);
    if (is_tile) {
#pragma unroll
      for (int total = 0; total < kTotals; ++total) {
        for (int lanes = kWarp / 2; lanes; lanes /= 2) {
          totals[total] = Merge(total, totals[total], __shfl_xor_sync(~0u, totals[total], lanes));
        }
        if (threadIdx.x % kWarp == 0) smem.warp_totals[threadIdx.x / kWarp][total] = totals[total];
      }
    }
  }
  __syncthreads();  // This also frees the smem for the next blocking.
  if (is_tile && threadIdx.x == 0) {
#pragma unroll
    for (int total = 0; total < kTotals; ++total) {
      for (int warp = 1; warp < kLineWarps; ++warp) {
        totals[total] = Merge(total, totals[total], smem.warp_totals[warp][total]);
      }
    }
    StoreTotals(totals, inverse, out, blockIdx.x);
  }
}

template <typename Pair, __nv_fp8_interpretation_t kFormat>
__global__ void __launch_bounds__(kThreads, sizeof(Pair) == 4 ? 3 : 2)
    MeasureKernel(const Problem p, Totals first, Totals second, Grid grid) {
  __shared__ MeasureStorage smem;
  const Tile tile(p, grid);
  Vec8<Pair> fragment[kFragment];
  tile.Load<Pair>(p, [&](int i, const Vec8<Pair>& row) { fragment[i] = row; }, p.x);
  const auto measure = [&](Totals out) {
    if (out.blocking == Blocking::kRow) {
      MeasureTile<kFormat, true>(p, tile, out, fragment, smem);
    } else if (out.blocking != Blocking::kNone) {
      MeasureTile<kFormat, false>(p, tile, out, fragment, smem);
    }
  };
  measure(first), measure(second);
}

template <__nv_fp8_interpretation_t kFormat>
auto KernelFor(DType type) {
  if (type == DType::kBf16) return MeasureKernel<__nv_bfloat162, kFormat>;
  if (type == DType::kF16) return MeasureKernel<__half2, kFormat>;
  return MeasureKernel<float2, kFormat>;
}

}  // namespace

cudaError_t LaunchMeasure(const Problem& problem, Totals first, Totals second, Grid grid,
                          DType type, bool e5m2, cudaStream_t stream) {
  const auto kernel = e5m2 ? KernelFor<__NV_E5M2>(type) : KernelFor<__NV_E4M3>(type);
  if (grid.ctas) kernel<<<grid.ctas, kThreads, 0, stream>>>(problem, first, second, grid);
  return cudaGetLastError();
}

}  // namespace jaxbf16::quantize
