// The functor that turns a tile of dh, the gradient of silu(gate) * up, into FP8 operands.
//
// Its five results would overflow the subtiles, and a block of a column spans both warpgroups. So
// the consumers do the quantize kernel's work on each 128x128 half of the tile, with that kernel's
// fragments and stores. The subtiles bring the first half of gate and up, and then serve as
// scratch.
#pragma once

#include "kernels/quantize/swiglu.cuh"
#include "kernels/sm90_gemm/epilogue_functors.cuh"
#include "kernels/sm90_gemm/epilogue_subtile.cuh"

namespace jaxbf16::gemm {

using Bf16Fragment = quantize::Bf16Row[quantize::kFragment];

// Restates what the handler has checked, so that only the code for that is compiled.
__device__ inline quantize::SwigluGradients WithKnownLayouts(
    const quantize::SwigluGradients& problems) {
  quantize::SwigluGradients p = problems;
  const auto restate = [&](quantize::Problem& own, Blocking row_major) {
    own.rows = own.padded_rows = uint32_t(problems.of_gate.rows);
    own.columns = uint32_t(problems.of_gate.columns);
    own.power_of_two = problems.of_gate.power_of_two;
    own.row_major.blocking = row_major;
  };
  restate(p.of_gate, Blocking::kRow), restate(p.of_up, Blocking::kRow);
  restate(p.of_product, Blocking::kNone);
  p.of_gate.column_major.blocking = p.of_up.column_major.blocking = Blocking::kColumn;
  return p;
}

// Reads this thread's fragment of the first two subtiles, and that of the last two.
__device__ inline void ReadFragments(const Fragment& at, Bf16Fragment& first,
                                     Bf16Fragment& second) {
  const uint32_t row = at.thread / quantize::kFragmentsPerSide * quantize::kFragment;
  const uint32_t vector = at.thread % quantize::kFragmentsPerSide;
  const auto read = [&](uint32_t subtile, int i, quantize::Bf16Row& to) {
    const uint4 bits = SmemAt<uint4>(SmemAddress(at.subtiles) + subtile * kSubtileBytes +
                                     Swizzle128(row + i, vector % 8));
    memcpy(&to, &bits, sizeof bits);
  };
#pragma unroll
  for (int i = 0; i < quantize::kFragment; ++i) {
    read(vector / 8, i, first[i]), read(vector / 8 + 2, i, second[i]);
  }
}

// Says where the rows of gate and up are, and what is made of each. Here they are the tile's own.
struct DenseRows {
  // Brings a half of gate and up into L2. Doing so during the mainloop slows that down.
  __device__ void Prefetch(const quantize::SwigluGradients& p, const quantize::Tile& half) const {
    const int64_t row = half.top + half.thread / 2;
    const int64_t offset = row * p.of_gate.columns + half.left() + half.thread % 2 * kBlock / 2;
    PrefetchLine(static_cast<const __nv_bfloat16*>(p.of_gate.x) + offset);
    PrefetchLine(static_cast<const __nv_bfloat16*>(p.of_up.x) + offset);
  }

  // Calls `keep(i, gate, up)` for the rows of the thread's fragment. Any others count as zeros.
  template <typename Keep>
  __device__ void Load(const quantize::SwigluGradients& p, const quantize::Tile& half,
                       Keep keep) const {
    half.Load<__nv_bfloat162>(p.of_gate, keep, p.of_gate.x, p.of_up.x);
  }

  __device__ __forceinline__ void Differentiate(quantize::SwigluFragments& terms,
                                                const quantize::Tile&, const Bf16Fragment& gate,
                                                const Bf16Fragment& up,
                                                const Bf16Fragment& dh) const {
#pragma unroll
    for (int i = 0; i < quantize::kFragment; ++i) terms.Differentiate(i, gate[i], up[i], dh[i]);
  }
};

// M and N must be multiples of 128. kFormat is that of the two gradients.
template <__nv_fp8_interpretation_t kFormat, typename Rows>
__device__ __forceinline__ void QuantizeSwigluGradients(WideAccumulators& acc, const Fragment& at,
                                                        const quantize::SwigluGradients& problems,
                                                        quantize::Grid grid, const Rows& rows) {
  using Layout = SubtileLayout<
      KernelConfig<kTile128x256, DType::kE4M3, DType::kE4M3, EpilogueKind::kBf16Only>>;
  const quantize::SwigluGradients p = WithKnownLayouts(problems);
  const uint32_t warpgroup = at.top / kWgmmaM % 2;
  const int right = min(at.left + 2 * kBlock, int(p.of_gate.columns));
  const auto half_at = [&](int left) {
    return quantize::Tile(p.of_gate, grid, at.top / kBlock * kBlock, left,
                          warpgroup * kWarpgroup + RereadThreadInWarpgroup());
  };

  // A warp's fragments lie in its own 16 rows of the subtiles, and so do its accumulators.
  Bf16Fragment gate, up, dh, later_dh;
  ReadFragments(at, gate, up);
  __syncwarp();
#pragma unroll
  for (int i = 0; i < Layout::kChunks; ++i) {
    Layout::Write16Bit<false, true>(acc + i * Layout::kAccPerChunk,
                                    at.subtiles + i * kSubtileBytes);
  }
  __syncwarp();
  ReadFragments(at, dh, later_dh);
  if (at.left + kBlock < right) rows.Prefetch(p, half_at(at.left + kBlock));
  quantize::SyncTile();

  auto* const scratch = reinterpret_cast<quantize::SharedStorage*>(
      at.subtiles - warpgroup * Layout::kChunks * kSubtileBytes);
  static_assert(3 * sizeof *scratch <= 2 * Layout::kChunks * kSubtileBytes);
#pragma unroll 1
  for (int left = at.left; left < right; left += kBlock) {
    quantize::SwigluFragments terms;
    rows.Differentiate(terms, half_at(left), gate, up, dh);
#pragma unroll
    for (int i = 0; i < quantize::kFragment; ++i) {
      dh[i] = later_dh[i];
      gate[i] = up[i] = {};  // The compiler would keep the old ones until the next are loaded.
    }

    // Eight warps are too few to hide a barrier's latency, so the three terms share the barriers.
    using quantize::TileQuantizer;
    const quantize::Tile half = half_at(left);
    const TileQuantizer<kFormat, __nv_bfloat162> of_gate(p.of_gate, half, terms.d_gate, scratch[0]);
    const TileQuantizer<kFormat, __nv_bfloat162> of_up(p.of_up, half, terms.d_up, scratch[1]);
    const TileQuantizer<__NV_E4M3, __nv_bfloat162> of_product(p.of_product, half, terms.h,
                                                              scratch[2]);
    of_gate.WriteAmax(), of_up.WriteAmax(), of_product.WriteAmax();
    quantize::SyncTile();
    of_gate.WriteScales(), of_up.WriteScales(), of_product.WriteScales();
    quantize::SyncTile();
    of_gate.EncodeLayouts(), of_up.EncodeLayouts();
    if (left + kBlock < right) {
      const auto keep = [&](int i, const auto& g, const auto& u) { gate[i] = g, up[i] = u; };
      rows.Load(p, half_at(left + kBlock), keep);
    }
    of_product.EncodeLayouts();
    quantize::SyncTile();
    of_gate.StoreTransposed(), of_up.StoreTransposed();
    if (p.of_product.column_major.blocking != Blocking::kNone) of_product.StoreTransposed();
    quantize::SyncTile();
  }
}

struct QuantizedSwigluGradients : FunctorDefaults {
  CUtensorMap gate_map, up_map;
  quantize::SwigluGradients problems;
  quantize::Grid grid;

  __device__ bool stores_accumulators() const { return false; }
  __device__ const CUtensorMap* SourceOf(int subtile) const {
    return subtile < 2 ? &gate_map : &up_map;
  }
  __device__ Box BoxOf(int subtile, int left, const CUtensorMap&) const {
    return {nullptr, left + subtile % 2 * kWgmmaM};
  }

  __device__ void Apply(WideAccumulators& acc, const Fragment& at) const {
    if (at.top < at.rows) QuantizeSwigluGradients<__NV_E4M3>(acc, at, problems, grid, DenseRows{});
  }
};

}  // namespace jaxbf16::gemm
