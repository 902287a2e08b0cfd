// Quantizes a matrix to blockwise FP8, row-major, column-major or both, reading it once.
//
// A thread block owns a 128x128 tile, which holds whole blocks of every shape. Each of its 16x16
// threads keeps an 8x8 patch in registers from the load to the last store.
#pragma once

#include "kernels/common/fp8.cuh"
#include "kernels/quantize/quantize.h"

namespace jaxbf16::quantize {

using fp8::Encode, fp8::MultiplyFlushed, fp8::Scale, fp8::ScaleFor;
using fp8::kOctet, fp8::MagnitudeBits, fp8::MaxMagnitude, fp8::Octet, fp8::Widen;

inline constexpr int kPatch = kOctet;
inline constexpr int kPatches = kBlock / kPatch;  // Along one side of a tile.
inline constexpr int kThreads = kPatches * kPatches;
inline constexpr int kWarp = 32;
static_assert(kThreads == 2 * kBlock, "one thread finishes each row, and one each column");

// The part of a row-major matrix from a patch's corner on. `rows` and `columns` count what is left.
template <typename T>
struct Window {
  T* corner;
  int64_t stride;
  int rows, columns;

  __device__ Window(T* matrix, int64_t height, int64_t width, int64_t row, int64_t column)
      : corner(matrix + row * width + column),
        stride(width),
        rows(max(min(height - row, int64_t{kPatch}), int64_t{0})),
        columns(max(min(width - column, int64_t{kPatch}), int64_t{0})) {}

  __device__ bool WholeAndAligned(uintptr_t alignment) const {
    return rows == kPatch && columns == kPatch &&
           (reinterpret_cast<uintptr_t>(corner) | stride * sizeof(T)) % alignment == 0;
  }
};

// Row i of a patch. Elements past the edge read as zero, which changes no maximum.
template <typename Pair, bool kWhole, typename T>
__device__ Octet<Pair> LoadRow(const Window<const T>& from, const T* corner, int i) {
  const T* row = corner + i * from.stride;
  if constexpr (kWhole) return fp8::Load(reinterpret_cast<const Octet<Pair>*>(row));
  const auto at = [&](int j) { return i < from.rows && j < from.columns ? row[j] : T(0.0f); };
  Octet<Pair> octet;
#pragma unroll
  for (int j = 0; j < kPatch; j += 2) octet.pairs[j / 2] = Pair{at(j), at(j + 1)};
  return octet;
}

__device__ inline void Store(const uint2 (&bytes)[kPatch], Window<uint8_t> to) {
  if (to.WholeAndAligned(sizeof(uint2))) {
#pragma unroll
    for (int i = 0; i < kPatch; ++i)
      *reinterpret_cast<uint2*>(to.corner + i * to.stride) = bytes[i];
    return;
  }
#pragma unroll
  for (int i = 0; i < kPatch; ++i) {
    const uint64_t row = uint64_t{bytes[i].y} << 32 | bytes[i].x;
#pragma unroll 1
    for (int j = 0; i < to.rows && j < to.columns; ++j) to.corner[i * to.stride + j] = row >> 8 * j;
  }
}

// Lines are a tile's 128 rows, then its 128 columns.
struct alignas(16) Shared {
  union {
    uint32_t patch_amax[kPatches][2 * kBlock + 4];  // The padding spreads patches over the banks.
    uint2 transposed[kBlock][kPatches];
  };
  float line_inverse[2 * kBlock];
  uint32_t warp_amax[kThreads / kWarp];
};

template <typename Pair>
__device__ void WriteRowMaxima(const Octet<Pair> (&patch)[kPatch], uint32_t* maxima) {
#pragma unroll
  for (int i = 0; i < kPatch; ++i) maxima[i] = MagnitudeBits(MaxMagnitude(patch[i]));
}

template <typename Pair>
__device__ void WriteColumnMaxima(const Octet<Pair> (&patch)[kPatch], uint32_t* maxima) {
#pragma unroll
  for (int j = 0; j < kPatch / 2; ++j) {
    Pair amax = patch[0].pairs[j];
#pragma unroll
    for (int i = 1; i < kPatch; ++i) amax = MaxMagnitude(amax, patch[i].pairs[j]);
    maxima[2 * j] = MagnitudeBits(Widen(amax).x);
    maxima[2 * j + 1] = MagnitudeBits(Widen(amax).y);
  }
}

// Encodes the patch's rows, or with kTransposed its columns. `inverse(i, j)` scales an element.
template <__nv_fp8_interpretation_t kFormat, bool kTransposed, typename Pair, typename Inverse>
__device__ void EncodePatch(const Octet<Pair> (&patch)[kPatch], Inverse inverse,
                            uint2 (&bytes)[kPatch]) {
#pragma unroll
  for (int line = 0; line < kPatch; ++line) {
    float scaled[kPatch];
#pragma unroll
    for (int along = 0; along < kPatch; ++along) {
      const int i = kTransposed ? along : line, j = kTransposed ? line : along;
      const float2 pair = Widen(patch[i].pairs[j / 2]);
      scaled[along] = MultiplyFlushed(j % 2 ? pair.y : pair.x, inverse(i, j));
    }
    bytes[line] = Encode<kFormat>(scaled);
  }
}

// A thread block's tile, and this thread's patch of it.
struct Tile {
  int64_t matrix, row_tile, column_tile;
  // In x: its first row, and the end of those to read, and to write. The ends differ for rows that
  // are in no group, which count as zeros.
  int64_t top, read_end, end;
  Grid grid;

  __device__ Tile(const Problem& p, Grid grid) : grid(grid) {
    const uint32_t tiles = grid.down * grid.across, tile = blockIdx.x % tiles;
    matrix = blockIdx.x / tiles, row_tile = tile / grid.across, column_tile = tile % grid.across;
    top = row_tile * kBlock, read_end = end = p.rows;
    if (!p.groups.spans) return;
    // The grid is for any sizes. Its spare tiles find the last span, which is empty.
    const int found = p.groups.Find(row_tile);
    const Span span = p.groups.spans[found];
    top = span.first + (row_tile - span.first_piece) * kBlock;
    read_end = found < p.groups.grouped_spans() ? span.end : 0, end = span.end;
  }

  // Calls `visit(i, rows...)` with each row of the patch in `arrays`, which are shaped like x.
  // Only x's alignment is tested, for XLA aligns every buffer to 16 bytes at least.
  template <typename Pair, typename Visit, typename... Arrays>
  __device__ __forceinline__ void Read(const Problem& p, Visit visit,
                                       const Arrays*... arrays) const {
    using T = decltype(Pair::x);
    const auto* x = static_cast<const T*>(p.x);
    const int row = threadIdx.x / kPatches * kPatch, column = threadIdx.x % kPatches * kPatch;
    const Window from(x + matrix * p.rows * p.columns, read_end, p.columns, top + row,
                      column_tile * kBlock + column);
    const auto rows = [&](auto whole) {
#pragma unroll
      for (int i = 0; i < kPatch; ++i) {
        visit(i, LoadRow<Pair, decltype(whole)::value>(
                     from, static_cast<const T*>(arrays) + (from.corner - x), i)...);
      }
    };
    from.WholeAndAligned(alignof(Octet<Pair>)) ? rows(std::true_type{}) : rows(std::false_type{});
  }
};

// Quantizes the patches of a thread block into the problem's outputs.
template <__nv_fp8_interpretation_t kFormat, typename Pair>
__device__ __forceinline__ void Write(const Problem& p, const Tile& tile,
                                      const Octet<Pair> (&patch)[kPatch], Shared& shared) {
  const int64_t matrix = tile.matrix, row_tile = tile.row_tile, column_tile = tile.column_tile;
  const int64_t top = tile.top, left = column_tile * kBlock, end = tile.end;
  const int64_t offset = matrix * p.rows * p.columns;
  const uint32_t row_tiles = tile.grid.down, column_tiles = tile.grid.across;
  const int down = threadIdx.x / kPatches, across = threadIdx.x % kPatches;
  const int row = down * kPatch, column = across * kPatch;

  // Each patch reports the maxima of its lines. A tile's maximum comes from those of its columns.
  const auto wanted = [&](Blocking blocking) {
    return p.row_major.blocking == blocking || p.column_major.blocking == blocking;
  };
  const bool by_row = wanted(Blocking::kRow);
  const bool by_column = wanted(Blocking::kColumn) || wanted(Blocking::kTile);
  if (by_row) WriteRowMaxima(patch, &shared.patch_amax[across][row]);
  if (by_column) WriteColumnMaxima(patch, &shared.patch_amax[down][kBlock + column]);
  __syncthreads();

  // Each thread finishes one line, and writes its scale.
  const bool owns_row = threadIdx.x < kBlock;
  if (owns_row ? by_row : by_column) {
    uint32_t amax = 0;
#pragma unroll
    for (int i = 0; i < kPatches; ++i) amax = max(amax, shared.patch_amax[i][threadIdx.x]);
    const uint32_t warp_amax = __reduce_max_sync(~0u, amax);
    if (threadIdx.x % kWarp == 0) shared.warp_amax[threadIdx.x / kWarp] = warp_amax;
    const Scale scale = ScaleFor<kFormat>(amax, p.power_of_two);
    shared.line_inverse[threadIdx.x] = scale.inverse;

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

  // `transposed` is a std::bool_constant, so that each orientation is compiled apart.
  const auto encode = [&](Output out, auto transposed, uint2(&bytes)[kPatch]) {
    constexpr bool kTransposed = decltype(transposed)::value;
    if (out.blocking == Blocking::kTile) {
      const uint32_t* amax = &shared.warp_amax[kBlock / kWarp];
      const Scale scale =
          ScaleFor<kFormat>(max(max(amax[0], amax[1]), max(amax[2], amax[3])), p.power_of_two);
      const int64_t index =
          kTransposed ? column_tile * row_tiles + row_tile : row_tile * column_tiles + column_tile;
      if (threadIdx.x == 0) out.scales[matrix * row_tiles * column_tiles + index] = scale.value;
      EncodePatch<kFormat, kTransposed>(patch, [&](int, int) { return scale.inverse; }, bytes);
    } else if (kTransposed || out.blocking == Blocking::kColumn) {
      const float* inverse = &shared.line_inverse[kBlock + column];
      EncodePatch<kFormat, kTransposed>(patch, [&](int, int j) { return inverse[j]; }, bytes);
    } else {
      const float* inverse = &shared.line_inverse[row];
      EncodePatch<kFormat, kTransposed>(patch, [&](int i, int) { return inverse[i]; }, bytes);
    }
  };

  uint2 bytes[kPatch];
  if (p.row_major.blocking != Blocking::kNone) {
    encode(p.row_major, std::false_type{}, bytes);
    Store(bytes, Window(p.row_major.values + offset, end, p.columns, top + row, left + column));
  }

  // Patches swap places across the diagonal, so that neighbouring threads store neighbouring
  // bytes. The XOR keeps both sides of the exchange free of bank conflicts.
  if (p.column_major.blocking != Blocking::kNone) {
    encode(p.column_major, std::true_type{}, bytes);
#pragma unroll
    for (int i = 0; i < kPatch; ++i) shared.transposed[column + i][down ^ across] = bytes[i];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kPatch; ++i) bytes[i] = shared.transposed[row + i][down ^ across];
    Store(bytes, Window(p.column_major.values + offset, p.columns, p.padded_rows, left + row,
                        row_tile * kBlock + column));
  }
}

}  // namespace jaxbf16::quantize
