// Quantizes one tile to blockwise FP8. It reads the tile once, and writes it row-major,
// column-major or both.
//
// A CTA owns a 128x128 tile, which holds whole blocks of every shape. Each of its 16x16 threads
// keeps an 8x8 fragment in registers from the load to the last store.
#pragma once

#include "kernels/common/fp8.cuh"
#include "kernels/quantize/quantize.h"

namespace jaxbf16::quantize {

using fp8::Encode, fp8::MultiplyFlushed, fp8::Scale, fp8::ScaleFor;
using fp8::kVecSize, fp8::MagnitudeBits, fp8::MaxMagnitude, fp8::Vec8, fp8::Widen;

inline constexpr int kFragment = kVecSize;
inline constexpr int kFragmentsPerSide = kBlock / kFragment;
inline constexpr int kThreads = kFragmentsPerSide * kFragmentsPerSide;
inline constexpr int kWarp = 32;
static_assert(kThreads == 2 * kBlock, "one thread reduces each row, and one each column");

// A fragment's place in a row-major matrix. `rows` and `columns` say how much of it is in bounds.
template <typename T>
struct FragmentView {
  T* origin;
  int64_t stride;
  int rows, columns;

  __device__ FragmentView(T* matrix, int64_t height, int64_t width, int64_t row, int64_t column)
      : origin(matrix + row * width + column),
        stride(width),
        rows(max(min(height - row, int64_t{kFragment}), int64_t{0})),
        columns(max(min(width - column, int64_t{kFragment}), int64_t{0})) {}

  __device__ bool WholeAndAligned(uintptr_t alignment) const {
    return rows == kFragment && columns == kFragment &&
           (reinterpret_cast<uintptr_t>(origin) | stride * sizeof(T)) % alignment == 0;
  }
};

// Loads row i of a fragment. Elements past the edge read as zero, which changes no maximum.
template <typename Pair, bool kWhole, typename T>
__device__ Vec8<Pair> LoadRow(const FragmentView<const T>& from, const T* origin, int i) {
  const T* row = origin + i * from.stride;
  if constexpr (kWhole) return fp8::Load(reinterpret_cast<const Vec8<Pair>*>(row));
  const auto at = [&](int j) { return i < from.rows && j < from.columns ? row[j] : T(0.0f); };
  Vec8<Pair> vec;
#pragma unroll
  for (int j = 0; j < kFragment; j += 2) vec.pairs[j / 2] = Pair{at(j), at(j + 1)};
  return vec;
}

// A partial or unaligned fragment is stored a byte at a time.
__device__ inline void Store(const uint2 (&bytes)[kFragment], FragmentView<uint8_t> to) {
  if (to.WholeAndAligned(sizeof(uint2))) {
#pragma unroll
    for (int i = 0; i < kFragment; ++i)
      *reinterpret_cast<uint2*>(to.origin + i * to.stride) = bytes[i];
    return;
  }
#pragma unroll
  for (int i = 0; i < kFragment; ++i) {
    const uint64_t row = uint64_t{bytes[i].y} << 32 | bytes[i].x;
#pragma unroll 1
    for (int j = 0; i < to.rows && j < to.columns; ++j) to.origin[i * to.stride + j] = row >> 8 * j;
  }
}

// A line is a row or a column of the tile. Lines 0 to 127 are the rows, and the rest the columns.
struct alignas(16) SharedStorage {
  union {
    // The padding avoids bank conflicts.
    uint32_t fragment_amax[kFragmentsPerSide][2 * kBlock + 4];
    uint2 transposed[kBlock][kFragmentsPerSide];
  };
  float line_inverse[2 * kBlock];
  uint32_t warp_amax[kThreads / kWarp];
};

template <typename Pair>
__device__ void WriteRowAmax(const Vec8<Pair> (&fragment)[kFragment], uint32_t* maxima) {
#pragma unroll
  for (int i = 0; i < kFragment; ++i) maxima[i] = MagnitudeBits(MaxMagnitude(fragment[i]));
}

template <typename Pair>
__device__ void WriteColumnAmax(const Vec8<Pair> (&fragment)[kFragment], uint32_t* maxima) {
#pragma unroll
  for (int j = 0; j < kFragment / 2; ++j) {
    Pair amax = fragment[0].pairs[j];
#pragma unroll
    for (int i = 1; i < kFragment; ++i) amax = MaxMagnitude(amax, fragment[i].pairs[j]);
    maxima[2 * j] = MagnitudeBits(Widen(amax).x);
    maxima[2 * j + 1] = MagnitudeBits(Widen(amax).y);
  }
}

// Encodes the fragment's rows, or with kTransposed its columns. `inverse(i, j)` gives the inverse
// of an element's scale.
template <__nv_fp8_interpretation_t kFormat, bool kTransposed, typename Pair, typename Inverse>
__device__ void EncodeFragment(const Vec8<Pair> (&fragment)[kFragment], Inverse inverse,
                               uint2 (&bytes)[kFragment]) {
#pragma unroll
  for (int line = 0; line < kFragment; ++line) {
    float scaled[kFragment];
#pragma unroll
    for (int along = 0; along < kFragment; ++along) {
      const int i = kTransposed ? along : line, j = kTransposed ? line : along;
      const float2 pair = Widen(fragment[i].pairs[j / 2]);
      scaled[along] = MultiplyFlushed(j % 2 ? pair.y : pair.x, inverse(i, j));
    }
    bytes[line] = Encode<kFormat>(scaled);
  }
}

// Locates a CTA's tile, and loads this thread's fragment of it.
struct Tile {
  int64_t matrix, row_tile, column_tile;
  // The tile starts at row `top` of x. It reads rows up to `read_end`, and writes them up to `end`.
  // The two differ for rows that are in no group, which count as zeros.
  int64_t top, read_end, end;
  Grid grid;

  __device__ Tile(const Problem& p, Grid grid) : grid(grid) {
    const uint32_t tiles = grid.row_tiles * grid.column_tiles, tile = blockIdx.x % tiles;
    matrix = blockIdx.x / tiles;
    row_tile = tile / grid.column_tiles, column_tile = tile % grid.column_tiles;
    top = row_tile * kBlock, read_end = end = p.rows;
    if (!p.groups.spans) return;

    // The grid is large enough for any group sizes. Spare CTAs find the last span, which is empty.
    const int found = p.groups.FindSpan(row_tile);
    const GroupSpan span = p.groups.spans[found];
    top = span.begin + (row_tile - span.first_tile) * kBlock;
    read_end = found < p.groups.grouped_spans() ? span.end : 0, end = span.end;
  }

  // Calls `visit(i, rows...)` with row i of the fragment in each of `arrays`, which are shaped
  // like x. Only x's alignment is tested, because XLA aligns every buffer to at least 16 bytes.
  template <typename Pair, typename Visit, typename... Arrays>
  __device__ __forceinline__ void Load(const Problem& p, Visit visit,
                                       const Arrays*... arrays) const {
    using T = decltype(Pair::x);
    const auto* x = static_cast<const T*>(p.x);
    const int row = threadIdx.x / kFragmentsPerSide * kFragment;
    const int column = threadIdx.x % kFragmentsPerSide * kFragment;
    const FragmentView from(x + matrix * p.rows * p.columns, read_end, p.columns, top + row,
                            column_tile * kBlock + column);
    const auto rows = [&](auto whole) {
#pragma unroll
      for (int i = 0; i < kFragment; ++i) {
        visit(i, LoadRow<Pair, decltype(whole)::value>(
                     from, static_cast<const T*>(arrays) + (from.origin - x), i)...);
      }
    };
    from.WholeAndAligned(alignof(Vec8<Pair>)) ? rows(std::true_type{}) : rows(std::false_type{});
  }
};

// Quantizes a CTA's fragments into the problem's outputs. Every thread of the CTA must call this.
template <__nv_fp8_interpretation_t kFormat, typename Pair>
__device__ __forceinline__ void QuantizeTile(const Problem& p, const Tile& tile,
                                             const Vec8<Pair> (&fragment)[kFragment],
                                             SharedStorage& smem) {
  const int64_t matrix = tile.matrix, row_tile = tile.row_tile, column_tile = tile.column_tile;
  const int64_t top = tile.top, left = column_tile * kBlock, end = tile.end;
  const int64_t offset = matrix * p.rows * p.columns;
  const uint32_t row_tiles = tile.grid.row_tiles, column_tiles = tile.grid.column_tiles;
  const int thread_row = threadIdx.x / kFragmentsPerSide;
  const int thread_column = threadIdx.x % kFragmentsPerSide;
  const int row = thread_row * kFragment, column = thread_column * kFragment;

  // Each thread writes the amax of its fragment's lines. A 128x128 block's amax will come from
  // those of the columns.
  const auto wanted = [&](Blocking blocking) {
    return p.row_major.blocking == blocking || p.column_major.blocking == blocking;
  };
  const bool by_row = wanted(Blocking::kRow);
  const bool by_column = wanted(Blocking::kColumn) || wanted(Blocking::kTile);
  if (by_row) WriteRowAmax(fragment, &smem.fragment_amax[thread_column][row]);
  if (by_column) WriteColumnAmax(fragment, &smem.fragment_amax[thread_row][kBlock + column]);
  __syncthreads();

  // Each thread reduces the amax of one line, and writes its scale.
  const bool owns_row = threadIdx.x < kBlock;
  if (owns_row ? by_row : by_column) {
    uint32_t amax = 0;
#pragma unroll
    for (int i = 0; i < kFragmentsPerSide; ++i) {
      amax = max(amax, smem.fragment_amax[i][threadIdx.x]);
    }
    const uint32_t warp_amax = __reduce_max_sync(~0u, amax);
    if (threadIdx.x % kWarp == 0) smem.warp_amax[threadIdx.x / kWarp] = warp_amax;
    const Scale scale = ScaleFor<kFormat>(amax, p.power_of_two);
    smem.line_inverse[threadIdx.x] = scale.inverse;

    const int64_t line = (owns_row ? top : left) + threadIdx.x % kBlock;
    const int64_t lines = owns_row ? p.rows : p.columns;
    const int64_t block =
        owns_row ? matrix * column_tiles + column_tile : matrix * row_tiles + row_tile;
    const Blocking mine = owns_row ? Blocking::kRow : Blocking::kColumn;
    if (line < (owns_row ? end : p.columns)) {
      if (p.row_major.blocking == mine) p.row_major.scales[block * lines + line] = scale.value;
      if (p.column_major.blocking == mine)
        p.column_major.scales[block * lines + line] = scale.value;
    }
  }
  __syncthreads();

  // `transposed` is a std::bool_constant, so that each layout is compiled separately.
  const auto encode = [&](Output out, auto transposed, uint2(&bytes)[kFragment]) {
    constexpr bool kTransposed = decltype(transposed)::value;
    if (out.blocking == Blocking::kTile) {
      const uint32_t* amax = &smem.warp_amax[kBlock / kWarp];
      const Scale scale =
          ScaleFor<kFormat>(max(max(amax[0], amax[1]), max(amax[2], amax[3])), p.power_of_two);
      const int64_t index =
          kTransposed ? column_tile * row_tiles + row_tile : row_tile * column_tiles + column_tile;
      if (threadIdx.x == 0) out.scales[matrix * row_tiles * column_tiles + index] = scale.value;
      EncodeFragment<kFormat, kTransposed>(
          fragment, [&](int, int) { return scale.inverse; }, bytes);
    } else if (kTransposed || out.blocking == Blocking::kColumn) {
      const float* inverse = &smem.line_inverse[kBlock + column];
      EncodeFragment<kFormat, kTransposed>(fragment, [&](int, int j) { return inverse[j]; }, bytes);
    } else {
      const float* inverse = &smem.line_inverse[row];
      EncodeFragment<kFormat, kTransposed>(fragment, [&](int i, int) { return inverse[i]; }, bytes);
    }
  };

  uint2 bytes[kFragment];
  if (p.row_major.blocking != Blocking::kNone) {
    encode(p.row_major, std::false_type{}, bytes);
    Store(bytes,
          FragmentView(p.row_major.values + offset, end, p.columns, top + row, left + column));
  }

  // For the column-major result, fragments are transposed through smem, so that the stores
  // coalesce. The XOR swizzle keeps both sides of the exchange free of bank conflicts.
  if (p.column_major.blocking != Blocking::kNone) {
    encode(p.column_major, std::true_type{}, bytes);
#pragma unroll
    for (int i = 0; i < kFragment; ++i) {
      smem.transposed[column + i][thread_row ^ thread_column] = bytes[i];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kFragment; ++i) {
      bytes[i] = smem.transposed[row + i][thread_row ^ thread_column];
    }
    Store(bytes, FragmentView(p.column_major.values + offset, p.columns, p.padded_rows, left + row,
                              row_tile * kBlock + column));
  }
}

}  // namespace jaxbf16::quantize
