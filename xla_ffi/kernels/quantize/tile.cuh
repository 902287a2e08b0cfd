// Quantizes one tile to blockwise FP8. It reads the tile once, and writes it row-major,
// column-major or both.
//
// A CTA owns a 128x128 tile, which holds whole blocks of every shape. Each of its 16x16 threads
// keeps an 8x8 fragment in registers from the load to the last store.
#pragma once

#include <algorithm>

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
  bool is_whole_and_aligned;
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
  if (to.is_whole_and_aligned) {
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

// Locates a tile, and loads this thread's fragment of it.
struct Tile {
  int64_t matrix, row_tile, column_tile;
  // The tile starts at row `top` of x. It reads rows up to `read_end`, and writes them up to `end`.
  // The two differ for rows that are in no group, which count as zeros.
  int64_t top, read_end, end;
  Grid grid;
  uint32_t thread;
  bool is_whole = false;  // If it is set, the kernel has no code for edges.

  // This is the tile that starts at that element of the only matrix, which has whole tiles.
  __device__ Tile(const Problem& p, Grid grid, uint32_t row, uint32_t column, uint32_t thread)
      : matrix(0),
        row_tile(row / kBlock),
        column_tile(column / kBlock),
        top(row),
        read_end(p.rows),
        end(p.rows),
        grid(grid),
        thread(thread),
        is_whole(true) {}

  // This is the CTA's own, in a grid that has one for each tile.
  __device__ Tile(const Problem& p, Grid grid) : grid(grid), thread(threadIdx.x) {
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

  __device__ int64_t left() const { return column_tile * kBlock; }
  __device__ int fragment_row() const { return thread / kFragmentsPerSide * kFragment; }
  __device__ int fragment_column() const { return thread % kFragmentsPerSide * kFragment; }

  // Returns this thread's part of the tile that starts at `row` and `column` of a matrix.
  template <typename T>
  __device__ FragmentView<T> View(T* matrix, int64_t height, int64_t width, int64_t row,
                                  int64_t column) const {
    row += fragment_row(), column += fragment_column();
    const auto extent = [](int64_t rest) {
      return int(max(min(rest, int64_t{kFragment}), int64_t{0}));
    };
    T* const origin = matrix + row * width + column;
    const int rows = extent(height - row), columns = extent(width - column);
    constexpr uintptr_t kAlignment = std::min(kFragment * sizeof(T), sizeof(uint4));
    const bool aligned =
        (reinterpret_cast<uintptr_t>(origin) | width * sizeof(T)) % kAlignment == 0;
    return {origin, width, rows, columns,
            is_whole || (rows == kFragment && columns == kFragment && aligned)};
  }

  // Calls `visit(i, rows...)` with row i of the fragment in each of `arrays`, which are shaped
  // like x. Only x's alignment is tested, because XLA aligns every buffer to at least 16 bytes.
  template <typename Pair, typename Visit, typename... Arrays>
  __device__ __forceinline__ void Load(const Problem& p, Visit visit,
                                       const Arrays*... arrays) const {
    using T = decltype(Pair::x);
    const auto* x = static_cast<const T*>(p.x);
    const auto from = View(x + matrix * p.rows * p.columns, read_end, p.columns, top, left());
    const auto rows = [&](auto whole) {
#pragma unroll
      for (int i = 0; i < kFragment; ++i) {
        visit(i, LoadRow<Pair, decltype(whole)::value>(
                     from, static_cast<const T*>(arrays) + (from.origin - x), i)...);
      }
    };
    from.is_whole_and_aligned ? rows(std::true_type{}) : rows(std::false_type{});
  }
};

// Unlike `__syncthreads`, this leaves out the further threads of a GEMM's CTA.
__device__ inline void SyncTile() { asm volatile("bar.sync 0, %0;" ::"n"(kThreads) : "memory"); }

// Quantizes a tile into a problem's outputs. Every thread of the tile takes each step in turn, with
// `SyncTile` between them.
template <__nv_fp8_interpretation_t kFormat, typename Pair>
class TileQuantizer {
 public:
  __device__ TileQuantizer(const Problem& p, const Tile& tile,
                           const Vec8<Pair> (&fragment)[kFragment], SharedStorage& smem)
      : p_(p), tile_(tile), fragment_(fragment), smem_(smem) {}

  // This does not end with a barrier, so the next tile needs other smem.
  __device__ __forceinline__ void Run() const {
    WriteAmax();
    SyncTile();
    WriteScales();
    SyncTile();
    EncodeLayouts();
    if (p_.column_major.blocking == Blocking::kNone) return;
    SyncTile();
    StoreTransposed();
  }

  // Each thread writes the amax of its fragment's lines. A 128x128 block's amax will come from
  // those of the columns.
  __device__ __forceinline__ void WriteAmax() const {
    const int row = tile_.fragment_row(), column = tile_.fragment_column();
    if (by_row()) WriteRowAmax(fragment_, &smem_.fragment_amax[column / kFragment][row]);
    if (by_column()) {
      WriteColumnAmax(fragment_, &smem_.fragment_amax[row / kFragment][kBlock + column]);
    }
  }

  // Each thread reduces the amax of one line, and writes its scale.
  __device__ __forceinline__ void WriteScales() const {
    const uint32_t thread = tile_.thread;
    const bool owns_row = thread < kBlock;
    if (!(owns_row ? by_row() : by_column())) return;
    uint32_t amax = 0;
#pragma unroll
    for (int i = 0; i < kFragmentsPerSide; ++i) amax = max(amax, smem_.fragment_amax[i][thread]);
    if (Wants(Blocking::kTile)) {
      const uint32_t warp_amax = __reduce_max_sync(~0u, amax);
      if (thread % kWarp == 0) smem_.warp_amax[thread / kWarp] = warp_amax;
    }
    const Scale scale = ScaleFor<kFormat>(amax, p_.power_of_two);
    smem_.line_inverse[thread] = scale.inverse;

    const int64_t line = (owns_row ? tile_.top : tile_.left()) + thread % kBlock;
    const int64_t block = owns_row ? tile_.matrix * tile_.grid.column_tiles + tile_.column_tile
                                   : tile_.matrix * tile_.grid.row_tiles + tile_.row_tile;
    const int64_t index = block * (owns_row ? p_.rows : p_.columns) + line;
    const Blocking mine = owns_row ? Blocking::kRow : Blocking::kColumn;
    if (tile_.is_whole || line < (owns_row ? tile_.end : p_.columns)) {
      if (p_.row_major.blocking == mine) p_.row_major.scales[index] = scale.value;
      if (p_.column_major.blocking == mine) p_.column_major.scales[index] = scale.value;
    }
  }

  // The row-major result is stored at once. The other is transposed through smem, so that its
  // stores coalesce. The XOR swizzle keeps both sides of the exchange free of bank conflicts.
  __device__ __forceinline__ void EncodeLayouts() const {
    const int row = tile_.fragment_row(), column = tile_.fragment_column();
    uint2 bytes[kFragment];
    if (p_.row_major.blocking != Blocking::kNone) {
      EncodeLayout<false>(p_.row_major, bytes);
      Store(bytes, tile_.View(p_.row_major.values + offset(), tile_.end, p_.columns, tile_.top,
                              tile_.left()));
    }
    if (p_.column_major.blocking != Blocking::kNone) {
      EncodeLayout<true>(p_.column_major, bytes);
#pragma unroll
      for (int i = 0; i < kFragment; ++i) {
        smem_.transposed[column + i][(row ^ column) / kFragment] = bytes[i];
      }
    }
  }

  __device__ __forceinline__ void StoreTransposed() const {
    const int row = tile_.fragment_row(), column = tile_.fragment_column();
    uint2 bytes[kFragment];
#pragma unroll
    for (int i = 0; i < kFragment; ++i) {
      bytes[i] = smem_.transposed[row + i][(row ^ column) / kFragment];
    }
    Store(bytes, tile_.View(p_.column_major.values + offset(), p_.columns, p_.padded_rows,
                            tile_.left(), tile_.row_tile * kBlock));
  }

 private:
  __device__ bool Wants(Blocking blocking) const {
    return p_.row_major.blocking == blocking || p_.column_major.blocking == blocking;
  }
  __device__ bool by_row() const { return Wants(Blocking::kRow); }
  __device__ bool by_column() const { return Wants(Blocking::kColumn) || Wants(Blocking::kTile); }
  __device__ int64_t offset() const { return tile_.matrix * p_.rows * p_.columns; }

  template <bool kTransposed>
  __device__ __forceinline__ void EncodeLayout(Output out, uint2 (&bytes)[kFragment]) const {
    const auto encode = [&](auto inverse) {
      EncodeFragment<kFormat, kTransposed>(fragment_, inverse, bytes);
    };
    if (out.blocking == Blocking::kTile) {
      const uint32_t* amax = &smem_.warp_amax[kBlock / kWarp];
      const Scale scale =
          ScaleFor<kFormat>(max(max(amax[0], amax[1]), max(amax[2], amax[3])), p_.power_of_two);
      const uint32_t rows = tile_.grid.row_tiles, columns = tile_.grid.column_tiles;
      const int64_t index = kTransposed ? tile_.column_tile * rows + tile_.row_tile
                                        : tile_.row_tile * columns + tile_.column_tile;
      if (tile_.thread == 0) out.scales[tile_.matrix * rows * columns + index] = scale.value;
      encode([&](int, int) { return scale.inverse; });
    } else if (kTransposed || out.blocking == Blocking::kColumn) {
      const float* inverse = &smem_.line_inverse[kBlock + tile_.fragment_column()];
      encode([&](int, int j) { return inverse[j]; });
    } else {
      const float* inverse = &smem_.line_inverse[tile_.fragment_row()];
      encode([&](int i, int) { return inverse[i]; });
    }
  }

  const Problem& p_;
  const Tile& tile_;
  const Vec8<Pair> (&fragment_)[kFragment];
  SharedStorage& smem_;
};

template <__nv_fp8_interpretation_t kFormat, typename Pair>
__device__ __forceinline__ void QuantizeTile(const Problem& p, const Tile& tile,
                                             const Vec8<Pair> (&fragment)[kFragment],
                                             SharedStorage& smem) {
  TileQuantizer<kFormat, Pair>(p, tile, fragment, smem).Run();
}

}  // namespace jaxbf16::quantize
