// The tile configurations that are compiled, and the plan that maps a problem onto one of them.
#pragma once

#include <algorithm>
#include <array>

#include "kernels/sm90_gemm/problem.h"

namespace jaxbf16::gemm {

inline constexpr int kWgmmaM = 64;                   // The rows of one consumer warpgroup.
inline constexpr int kSubtileBytes = kWgmmaM * 128;  // An epilogue subtile has 128-byte rows.

// The largest M that `GemmKernel` can quantize, and the largest of `FewTokensKernel`.
inline constexpr int kMaxQuantizedRows = 16, kMaxFewTokens = 32;

// A CTA's tile is m x n. The rows of operand A span m, and those of operand B span n.
//
// A scale for each row of A costs nothing. A scale for each row of B, and so for each column of the
// tile, costs a multiplication for each accumulator: see promotion.cuh.
struct TileConfig {
  int m, n;
  bool column_scales;  // Whether B may be in 1x128 blocks.
  int subtiles;        // How many epilogue subtiles each consumer warpgroup has in smem.
  int stage_cycles;    // The time for one block of K, as measured on an H100.

  // Split-K reduces in the subtiles, so they must hold the accumulators of every other CTA.
  constexpr int max_splits() const { return 1 + subtiles * kSubtileBytes / (kWgmmaM * n * 4); }
  constexpr bool scales_by_wgmma() const { return column_scales && n > 128; }
  // The epilogue needs two subtiles to stage 64 columns of float32.
  constexpr bool is_bf16_only() const { return subtiles < 2; }
  constexpr bool can_quantize() const { return n <= kMaxFewTokens; }
};

// `GemmKernel` has the first kDenseTiles, and `FewTokensKernel` the others.
inline constexpr int kDenseTiles = 10;
inline constexpr std::array<TileConfig, 14> kTileConfigs = {{
    {128, 256, false, 4, 1120},
    {128, 192, false, 3, 905},
    {128, 128, false, 4, 720},
    {128, 64, false, 2, 420},
    {64, 64, false, 6, 305},
    {128, 256, true, 4, 1320},
    {128, 192, true, 3, 1030},
    {128, 128, true, 4, 800},
    {64, 16, true, 2, 240},
    {128, 64, false, 1, 419},  // One subtile fewer makes room for one more stage.
    // The cycles of the last three are estimates, from their counts of instructions.
    {64, 16, true, 2, 240},
    {128, 16, true, 2, 300},
    {64, 32, true, 3, 390},
    {128, 32, true, 3, 490},
}};

// Returns the index of the first match. In a constant expression, no match fails to compile.
constexpr int FindTileConfig(int m, int n, bool column_scales, int first = 0) {
  for (int i = first;; ++i) {
    const TileConfig& tile = kTileConfigs.at(i);
    if (tile.m == m && tile.n == n && tile.column_scales == column_scales) return i;
  }
}

// Grouped GEMMs are compiled for these tiles only, and fused ones for the 128x256 tiles.
inline constexpr int kTile128x256 = FindTileConfig(128, 256, false);
inline constexpr int kTile128x128 = FindTileConfig(128, 128, false);
inline constexpr int kTile64x64 = FindTileConfig(64, 64, false);
inline constexpr int kTile128x256ColumnScales = FindTileConfig(128, 256, true);

// A cluster either multicasts or splits K, and never does both.
struct Plan {
  int tile;        // An index into kTileConfigs.
  bool swap_ab;    // A is rhs and B is lhs, so the epilogue transposes each tile.
  bool multicast;  // Two CTAs take tiles one above the other, and each loads half of B for both.
  int splits;      // The number of CTAs that split the K of one tile.
  int clusters;    // The number of persistent clusters in the grid.
  int raster_swizzle;  // How many cluster tiles the rasterization goes down before it moves across.

  constexpr int cluster_size() const { return multicast ? 2 : splits; }
};

// Returns the blocks of K in each split but the last. The last CTA reduces, so it takes a few more:
// the others' accumulators then arrive while it finishes. A wider tile needs a longer lead.
inline int KBlocksPerSplit(int k, const Plan& plan) {
  const int k_blocks = CeilDiv(k, kBlock);
  const int lead = std::min({kTileConfigs[plan.tile].n / 16, 4, k_blocks / 14});
  return plan.splits == 1 ? k_blocks : (k_blocks - lead) / plan.splits;
}

// How the epilogue's subtiles get from smem to global memory.
enum class StoreMode : int32_t {
  kTma,           // TMA stores them, while the consumers start on the next tile.
  kTmaReduceAdd,  // TMA adds them to a float32 result in place.
  kFused,         // The consumers read them back for `ApplyFusionAndStore`. This serves any result.
};

inline StoreMode StoreModeFor(const Problem& p) {
  const Output& out = p.out;
  const bool aligned = int64_t{p.n} * BytesOf(out.type) % 16 == 0;
  if (!aligned || out.bias || out.gelu) return StoreMode::kFused;
  if (!out.addend) return StoreMode::kTma;
  const bool in_place = out.addend == out.values && out.type == DType::kF32;
  return in_place ? StoreMode::kTmaReduceAdd : StoreMode::kFused;
}

// Whether a kernel with the `BiasAddendGelu` functor serves, in place of `StoreMode::kFused`.
inline bool FitsFunctorKernel(const Problem& p, const Plan& plan) {
  const bool in_e4m3 = p.lhs.type == DType::kE4M3 && p.rhs.type == DType::kE4M3;
  return StoreModeFor(p) == StoreMode::kFused && plan.tile == kTile128x256 && !plan.swap_ab &&
         in_e4m3 && BytesOf(p.out.type) == 2 && p.n % 8 == 0;
}

// The most common GEMMs, from e4m3 to bf16 with nothing fused, have kernels with no other epilogue.
// Those are up to 0.5% faster.
inline bool FitsBf16OnlyKernel(const Problem& p, const Plan& plan) {
  const bool narrow = kTileConfigs[plan.tile].n < kWgmmaM;
  const bool in_e4m3 = p.lhs.type == DType::kE4M3 && p.rhs.type == DType::kE4M3;
  return in_e4m3 && StoreModeFor(p) == StoreMode::kTma && p.out.type == DType::kBf16 &&
         plan.swap_ab == narrow;
}

// Whether `FewTokensKernel` serves a problem that has an `unquantized_lhs`.
inline bool FitsFewTokensKernel(const Problem& p) {
  const bool in_e4m3 = p.lhs.type == DType::kE4M3 && p.rhs.type == DType::kE4M3;
  const bool in_bf16 = p.unquantized_lhs.type == DType::kBf16 && p.out.type == DType::kBf16;
  return in_e4m3 && in_bf16 && p.batch == 1 && p.m <= kMaxFewTokens;
}

// Returns the plan that should be fastest on `num_sms` SMs. Nothing is timed, so the same problem
// always gets the same plan, and the same bits.
Plan ChoosePlan(const Problem& problem, int num_sms);

// Does the same for `FewTokensKernel`. The problem's N counts the rows of all the weights.
Plan FewTokensPlan(const Problem& problem, bool gated, int num_sms);

// Whether such a plan should beat a pass of the quantize kernel and then `GemmKernel`. With over 16
// tokens, quantizing bounds a CTA's rate, so most SMs must share the work.
inline bool PaysToQuantize(const Plan& plan, int num_sms) {
  const bool is_narrow = kTileConfigs[plan.tile].n <= kMaxQuantizedRows;
  return is_narrow || 3 * plan.clusters * plan.splits >= 2 * num_sms;
}

// Returns the one plan of the fused GEMMs: 128x256 tiles. Unless the problem is M-grouped, it has
// multicast, and so needs two SMs.
Plan WidePlan(const Problem& problem, int num_sms);

}  // namespace jaxbf16::gemm
