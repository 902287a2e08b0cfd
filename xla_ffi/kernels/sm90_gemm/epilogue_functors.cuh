// Epilogue functors. Each works on a thread's accumulators of a 128x256 tile, in registers. What it
// leaves in them is then rounded to 16 bits and stored by TMA, while the next mainloop runs.
//
// A functor is a parameter of its kernel, and has these members:
//   kExtraSubtiles         How many subtiles it fills itself, after the accumulators' four.
//   Apply                  The consumers' work.
//   stores_accumulators    Whether those four subtiles are stored.
//   SourceOf               The array from which TMA fills one of them before `Apply`. It is null
//                          for all four, or for none.
//   BoxOf                  Where a subtile is stored. Its source is read at the same columns.
#pragma once

#include <cuda.h>

#include "kernels/common/activations.cuh"
#include "kernels/common/fp8.cuh"
#include "kernels/sm90_gemm/epilogue_fusion.cuh"
#include "kernels/sm90_gemm/ptx.cuh"
#include "kernels/sm90_gemm/tile_scheduler.cuh"

namespace jaxbf16::gemm {

// A thread has two adjacent columns of every eight, in each of two rows. The four threads of a quad
// share those rows.
inline constexpr int kOctets = 32, kOctetsPerBlock = kBlock / 8;
using WideAccumulators = float[4 * kOctets];

// Returns the index of the first accumulator of a pair.
__device__ constexpr int PairAt(int octet, int row) { return 4 * octet + 2 * row; }

// Says where a thread's accumulators are.
struct Fragment {
  __device__ Fragment(const TileCoord& tile, int warpgroup, uint8_t* subtiles, int rows)
      : thread(RereadThreadInWarpgroup()),
        top(tile.row + warpgroup * kWgmmaM),
        left(tile.column),
        rows(rows),
        subtiles(subtiles) {}

  __device__ int RowInSubtile(int row) const {
    return thread / kWarp * 16 + thread % kWarp / 4 + 8 * row;
  }
  __device__ int Row(int row) const { return top + RowInSubtile(row); }
  __device__ int ColumnInTile(int octet) const { return 8 * octet + thread % 4 * 2; }

  // Whether this thread writes a row's scalar: it leads its quad, and the row is in bounds.
  __device__ bool Speaks(int row) const { return thread % 4 == 0 && Row(row) < rows; }

  uint32_t thread;
  int top, left;  // These are of the warpgroup's part of the tile.
  int rows;       // This is of the whole result.
  uint8_t* subtiles;
};

template <typename T, typename Combine>
__device__ T ReduceInQuad(T value, Combine combine) {
  value = combine(value, __shfl_xor_sync(~0u, value, 1));
  return combine(value, __shfl_xor_sync(~0u, value, 2));
}

struct Box {
  const CUtensorMap* map;
  int column;
};

// What most functors have.
struct FunctorDefaults {
  static constexpr int kExtraSubtiles = 0;
  __device__ bool stores_accumulators() const { return true; }
  __device__ const CUtensorMap* SourceOf(int) const { return nullptr; }
  __device__ Box BoxOf(int subtile, int left, const CUtensorMap& out) const {
    return {&out, left + subtile * kWgmmaM};
  }
};

// Computes gelu(product + bias + addend), each part of which is optional.
struct BiasAddendGelu : FunctorDefaults {
  CUtensorMap of_addend;
  Output out;
  int columns;

  __device__ const CUtensorMap* SourceOf(int) const { return out.addend ? &of_addend : nullptr; }

  __device__ void Apply(WideAccumulators& acc, const Fragment& at) const {
    if (out.bias) DispatchType(out.bias_type, out.bias, [&](auto* b) { AddBias(acc, at, b); });
    if (out.addend) {
      out.type == DType::kBf16 ? AddAddend<__nv_bfloat162>(acc, at) : AddAddend<__half2>(acc, at);
    }
    if (out.gelu) {
#pragma unroll
      for (float& value : acc) value = Gelu(value);
    }
  }

  // Columns past the edge read the last bias. Their results are dropped.
  template <typename T>
  __device__ void AddBias(WideAccumulators& acc, const Fragment& at, const T* bias) const {
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const int column = min(at.left + at.ColumnInTile(octet), columns - 2);
      const auto pair = *reinterpret_cast<const Vector<T, 2>*>(bias + column);
#pragma unroll
      for (int i = 0; i < 4; ++i) acc[PairAt(octet, 0) + i] += float(pair.elements[i % 2]);
    }
  }

  // Each warp reads just the part of the subtiles that it is about to overwrite.
  template <typename Pair>
  __device__ void AddAddend(WideAccumulators& acc, const Fragment& at) const {
    const uint32_t lane = at.thread % kWarp, row = at.thread / kWarp * 16 + lane % 16;
#pragma unroll
    for (int i = 0; i < kOctets / 2; ++i) {
      uint32_t pairs[4];
      const uint32_t subtile = SmemAddress(at.subtiles) + i / 4 * kSubtileBytes;
      Ldmatrix(subtile + Swizzle128(row, i % 4 * 2 + lane / 16), pairs);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 terms = fp8::Widen(reinterpret_cast<const Pair&>(pairs[j]));
        acc[8 * i + 2 * j] += terms.x, acc[8 * i + 2 * j + 1] += terms.y;
      }
    }
  }
};

// Quantizes silu(gate) * up in 1x128 blocks, for a gated B. The tile's first 128 columns are the
// gate's, so a thread has the gate and the up of each of its elements. Both are first rounded to
// bf16, which gives the bytes that the separate kernel would.
struct QuantizedSwiglu : FunctorDefaults {
  static constexpr int kExtraSubtiles = 1;

  CUtensorMap of_up, of_hidden;
  SwigluOutput hidden;
  int columns;
  bool stores_products;

  __device__ bool stores_accumulators() const { return stores_products; }

  __device__ Box BoxOf(int subtile, int left, const CUtensorMap& of_gate) const {
    const CUtensorMap* map = subtile < 2 ? &of_gate : subtile < 4 ? &of_up : &of_hidden;
    return {map, left / 2 + subtile % 2 * kWgmmaM};
  }

  __device__ void Apply(WideAccumulators& acc, const Fragment& at) const {
    const int left = at.left / 2;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      // Columns past the edge come from stale smem, and must not reach the amax.
      __nv_bfloat162 h[kOctetsPerBlock], amax = {0, 0};
#pragma unroll
      for (int octet = 0; octet < kOctetsPerBlock; ++octet) {
        const float *g = acc + PairAt(octet, row), *u = acc + PairAt(octet + kOctetsPerBlock, row);
        h[octet] = Swiglu(__floats2bfloat162_rn(g[0], g[1]), __floats2bfloat162_rn(u[0], u[1]));
        if (octet / 2 * 16 < columns - left) amax = fp8::MaxMagnitude(amax, h[octet]);
      }
      const auto larger = [](uint32_t a, uint32_t b) { return max(a, b); };
      const fp8::Scale scale = fp8::ScaleFor<__NV_E4M3>(
          ReduceInQuad(fp8::MagnitudeBits(amax), larger), hidden.power_of_two);
      if (at.Speaks(row))
        hidden.scales[int64_t{left / kBlock} * at.rows + at.Row(row)] = scale.value;

      uint8_t* const to = at.subtiles + 4 * kSubtileBytes + at.ColumnInTile(0);
#pragma unroll
      for (int octet = 0; octet < kOctetsPerBlock; ++octet) {
        const float2 pair = fp8::Widen(h[octet]);
        const uint32_t offset = Swizzle128(at.RowInSubtile(row), octet / 2) + octet % 2 * 8;
        *reinterpret_cast<uint16_t*>(to + offset) =
            __nv_cvt_float2_to_fp8x2({fp8::MultiplyFlushed(pair.x, scale.inverse),
                                      fp8::MultiplyFlushed(pair.y, scale.inverse)},
                                     __NV_SATFINITE, __NV_E4M3);
      }
    }
  }
};

// Turns logits into the terms of a softmax, exp(logit - maximum), with the maximum and the sum of
// each 1x128 block. So no logit is ever rounded, and bf16 costs a term only 2^-9 of itself.
struct SoftmaxTerms : FunctorDefaults {
  SoftmaxOutput softmax;
  bool stores_terms;

  __device__ bool stores_accumulators() const { return stores_terms; }

  __device__ void Apply(WideAccumulators& acc, const Fragment& at) const {
    const auto label_of = [&](int row) { return softmax.labels[min(at.Row(row), at.rows - 1)]; };
    const int labels[] = {label_of(0), label_of(1)};
    const float inverse_cap = softmax.softcap ? 1 / softmax.softcap : 0;
    if (inverse_cap) {
#pragma unroll
      for (float& logit : acc) logit = softmax.softcap * tanhf(logit * inverse_cap);
    }
    if (const int columns = softmax.classes - at.left; columns < 8 * kOctets) {
#pragma unroll
      for (int i = 0; i < 4 * kOctets; ++i) {
        if (at.ColumnInTile(i / 4) + i % 2 >= columns) acc[i] = -INFINITY;
      }
    }

    float maxima[2][2];
    ForEachBlock([&](int block, int row) {
      float most = -INFINITY;
      ForEachInBlock(acc, block, row, [&](float logit) { most = fmaxf(most, logit); });
      maxima[block][row] = ReduceInQuad(most, [](float a, float b) { return fmaxf(a, b); });
    });
    WriteLabelLogit<0>(acc, at, labels[0]), WriteLabelLogit<1>(acc, at, labels[1]);
    inverse_cap ? Exponentiate<true>(acc, at, maxima, inverse_cap)
                : Exponentiate<false>(acc, at, maxima, 0);
  }

  template <typename Visit>
  __device__ __forceinline__ static void ForEachBlock(Visit visit) {
#pragma unroll
    for (int i = 0; i < 4; ++i) visit(i / 2, i % 2);
  }

  template <typename Visit>
  __device__ __forceinline__ static void ForEachInBlock(WideAccumulators& acc, int block, int row,
                                                        Visit visit) {
#pragma unroll
    for (int i = 0; i < 2 * kOctetsPerBlock; ++i) {
      visit(acc[PairAt(block * kOctetsPerBlock + i / 2, row) + i % 2]);
    }
  }

  // Few threads hold a label, so the search through their registers seldom runs.
  template <int kRow>
  __device__ void WriteLabelLogit(const WideAccumulators& acc, const Fragment& at,
                                  int label) const {
    if (label < 0 && at.left == 0 && at.Speaks(kRow)) softmax.label_logits[at.Row(kRow)] = 0;
    const uint32_t offset = uint32_t(label) - at.left - at.ColumnInTile(0);
    if (offset >= 8 * kOctets || offset % 8 >= 2 || at.Row(kRow) >= at.rows) return;
    float logit = 0;
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) {
      if (offset == i / 2 * 8 + i % 2) logit = acc[PairAt(i / 2, kRow) + i % 2];
    }
    softmax.label_logits[at.Row(kRow)] = logit;
  }

  template <bool kCapped>
  __device__ void Exponentiate(WideAccumulators& acc, const Fragment& at,
                               const float (&maxima)[2][2], float inverse_cap) const {
    ForEachBlock([&](int block, int row) {
      float sum = 0;
      ForEachInBlock(acc, block, row, [&](float& value) {
        const float term = Exp(value - maxima[block][row]), tanh = value * inverse_cap;
        sum += term;
        // Padding has a logit of -inf, and fmaxf keeps its result at zero rather than NaN.
        value = kCapped ? term * fmaxf(1 - tanh * tanh, 0) : term;
      });
      sum = ReduceInQuad(sum, [](float a, float b) { return a + b; });
      const int first = at.left + block * kBlock;
      if (at.Speaks(row) && first < softmax.classes) {
        const int64_t index = int64_t{first / kBlock} * at.rows + at.Row(row);
        softmax.maxima[index] = maxima[block][row], softmax.sums[index] = sum;
      }
    });
  }
};

}  // namespace jaxbf16::gemm
