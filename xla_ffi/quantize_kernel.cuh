// Quantizes a matrix to blockwise FP8, row-major, column-major or both, reading it once.
//
// A thread block owns a 128x128 tile, which holds whole blocks of every shape. Each of its 16x16
// threads keeps an 8x8 patch in registers from the load to the last store.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cfloat>

#include "blocks.h"

namespace jaxbf16::quantize {

inline constexpr int kPatch = 8;
inline constexpr int kPatches = kBlock / kPatch;  // Along one side of a tile.
inline constexpr int kThreads = kPatches * kPatches;
inline constexpr int kWarp = 32;
static_assert(kThreads == 2 * kBlock, "one thread finishes each row, and one each column");

// Scales are laid out for the GEMM: those of 1x128 blocks column-major, those of 128x1 blocks
// row-major, and those of tiles like their values.
struct Output {
  Blocking blocking = Blocking::kNone;
  uint8_t* values = nullptr;
  float* scales = nullptr;
};

struct Problem {
  const void* x;
  int64_t rows, columns;
  uint32_t row_tiles, column_tiles;
  Output row_major, column_major;
  bool power_of_two;
};

// Inputs are handled in pairs (__nv_bfloat162, __half2 or float2): one instruction serves two.
template <typename Pair>
struct alignas(16) PatchRow {
  Pair pairs[kPatch / 2];
};

template <typename Pair>
__device__ Pair MaxMagnitude(Pair a, Pair b) {
  return __hmax2_nan(__habs2(a), __habs2(b));
}

// As integers, the bits of magnitudes keep their order, with NaN above all.
__device__ inline uint32_t MagnitudeBits(float x) { return __float_as_uint(x) & 0x7fffffff; }

__device__ inline float2 MaxMagnitude(float2 a, float2 b) {
  return {__uint_as_float(max(MagnitudeBits(a.x), MagnitudeBits(b.x))),
          __uint_as_float(max(MagnitudeBits(a.y), MagnitudeBits(b.y)))};
}

__device__ inline float2 Widen(__nv_bfloat162 pair) { return __bfloat1622float2(pair); }
__device__ inline float2 Widen(__half2 pair) { return __half22float2(pair); }
__device__ inline float2 Widen(float2 pair) { return pair; }

struct Scale {
  float value, inverse;
};

template <__nv_fp8_interpretation_t kFormat>
__device__ Scale ScaleFor(uint32_t amax_bits, bool power_of_two) {
  constexpr int kTopExponent = kFormat == __NV_E4M3 ? 8 : 15;
  constexpr float kTop = 1.75f * (1 << kTopExponent);
  if (amax_bits >= 0x7f800000) return {__uint_as_float(0x7fc00000), __uint_as_float(0x7fc00000)};
  if (power_of_two) {
    // The addition carries into the exponent just when the significand is over 1.75.
    const int exponent = max(static_cast<int>((amax_bits + 0x1fffff) >> 23) - kTopExponent, 1);
    return {__int_as_float(exponent << 23), __int_as_float((254 - exponent) << 23)};
  }
  const float scale = fmaxf(__uint_as_float(amax_bits) * (1 / kTop), FLT_MIN);
  return {scale, __frcp_rn(scale)};
}

// Subnormal inputs count as zero, as they do for XLA on a CPU.
__device__ inline float MultiplyFlushed(float x, float y) {
  float product;
  asm("mul.rn.ftz.f32 %0, %1, %2;" : "=f"(product) : "f"(x), "f"(y));
  return product;
}

template <__nv_fp8_interpretation_t kFormat>
__device__ uint2 Encode(const float (&scaled)[kPatch]) {
  const auto two = [&](int i) -> uint32_t {
    return __nv_cvt_float2_to_fp8x2({scaled[i], scaled[i + 1]}, __NV_SATFINITE, kFormat);
  };
  return {two(0) | two(2) << 16, two(4) | two(6) << 16};
}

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

// Elements past the edge read as zero, which changes no maximum.
template <typename Pair, typename T>
__device__ void Load(Window<const T> from, PatchRow<Pair> (&patch)[kPatch]) {
  if (from.WholeAndAligned(alignof(PatchRow<Pair>))) {
#pragma unroll
    for (int i = 0; i < kPatch; ++i) {
      const auto* source = reinterpret_cast<const uint4*>(from.corner + i * from.stride);
#pragma unroll
      for (int v = 0; v < sizeof(patch[i]) / sizeof(uint4); ++v) {
        const uint4 bits = __ldg(source + v);
        memcpy(reinterpret_cast<uint4*>(&patch[i]) + v, &bits, sizeof bits);
      }
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < kPatch; ++i) {
    const auto at = [&](int j) {
      return i < from.rows && j < from.columns ? from.corner[i * from.stride + j] : T(0.0f);
    };
#pragma unroll
    for (int j = 0; j < kPatch; j += 2) patch[i].pairs[j / 2] = Pair{at(j), at(j + 1)};
  }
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
__device__ void WriteRowMaxima(const PatchRow<Pair> (&patch)[kPatch], uint32_t* maxima) {
#pragma unroll
  for (int i = 0; i < kPatch; ++i) {
    const Pair* pairs = patch[i].pairs;
    const float2 amax =
        Widen(MaxMagnitude(MaxMagnitude(pairs[0], pairs[1]), MaxMagnitude(pairs[2], pairs[3])));
    maxima[i] = max(MagnitudeBits(amax.x), MagnitudeBits(amax.y));
  }
}

template <typename Pair>
__device__ void WriteColumnMaxima(const PatchRow<Pair> (&patch)[kPatch], uint32_t* maxima) {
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
__device__ void EncodePatch(const PatchRow<Pair> (&patch)[kPatch], Inverse inverse,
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

// Four resident blocks keep enough loads in flight while some of them compute.
template <typename Pair>
inline constexpr int kResidentBlocks = sizeof(Pair) == 4 ? 4 : 2;

template <typename Pair, __nv_fp8_interpretation_t kFormat>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<Pair>) Kernel(const Problem p) {
  using T = decltype(Pair::x);
  __shared__ Shared shared;

  const uint32_t tiles = p.row_tiles * p.column_tiles;
  const int64_t matrix = blockIdx.x / tiles;
  const uint32_t tile = blockIdx.x % tiles;
  const int64_t row_tile = tile / p.column_tiles, column_tile = tile % p.column_tiles;
  const int64_t top = row_tile * kBlock, left = column_tile * kBlock;
  const int64_t offset = matrix * p.rows * p.columns;
  const int down = threadIdx.x / kPatches, across = threadIdx.x % kPatches;
  const int row = down * kPatch, column = across * kPatch;

  PatchRow<Pair> patch[kPatch];
  Load(Window(static_cast<const T*>(p.x) + offset, p.rows, p.columns, top + row, left + column),
       patch);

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
        owns_row ? matrix * p.column_tiles + column_tile : matrix * p.row_tiles + row_tile;
    const Blocking mine = owns_row ? Blocking::kRow : Blocking::kColumn;
    if (line < lines) {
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
      const int64_t index = kTransposed ? column_tile * p.row_tiles + row_tile : tile;
      if (threadIdx.x == 0) out.scales[matrix * tiles + index] = scale.value;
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
    Store(bytes, Window(p.row_major.values + offset, p.rows, p.columns, top + row, left + column));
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
    Store(bytes,
          Window(p.column_major.values + offset, p.columns, p.rows, left + row, top + column));
  }
}

}  // namespace jaxbf16::quantize
