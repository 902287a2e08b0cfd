// Chooses a plan by a cost model, whose unit is one cycle of an SM.
#include "kernels/sm90_gemm/plan.h"

#include <algorithm>
#include <limits>

namespace jaxbf16::gemm {
namespace {

// The model's constants are fitted to an H100. The first three are fixed overheads.
constexpr double kCyclesPerTile = 400, kMulticastCycles = 280, kSplitKCycles = 800;
constexpr double kSlowdownWithoutMulticast = 1.02;  // Each CTA then reads all of B from L2.

// An SM takes these cycles to stage a byte in smem, to store one when nothing overlaps the store,
// and to send one to another CTA.
constexpr double kCyclesPerStagedByte = 0.02;
constexpr double kCyclesPerStoredByte = 0.035;
constexpr double kCyclesPerSentByte = 0.038;

// A larger tile leaves room for fewer stages, and so stalls longer on memory. The stall is this
// many cycles, times the tile's accumulators, times the bytes of the whole problem.
constexpr double kMemoryStallCycles = 6e-9;

// With a rasterization this many rows tall, one wave covers about a square of the result.
constexpr int kRasterRows = 2048;

// These bound the mean rows of a group. Up to the first, most groups fit one 64-row tile. From the
// second on, a group fills the two 128-row tiles of a cluster that multicasts.
constexpr int kMaxRowsForSmallTile = 48, kMinRowsForMulticast = 256;

// With a shorter K than this, a plan that multicasts is faster on all SMs than on just enough.
constexpr int kShortK = 2048;

struct Tiling {
  int64_t cluster_tiles;  // With multicast, a cluster's two tiles count as one.
  int64_t waves;
};

Tiling TilingOf(const Problem& p, const Plan& plan, int num_sms) {
  const TileConfig& tile = kTileConfigs[plan.tile];
  const int64_t cluster_tiles = p.batch *
                                CeilDiv(plan.swap_ab ? p.n : p.m, tile.m << plan.multicast) *
                                CeilDiv(plan.swap_ab ? p.m : p.n, tile.n);
  return {cluster_tiles, CeilDiv(cluster_tiles, num_sms / plan.cluster_size())};
}

bool CanImplement(const Problem& p, const Plan& plan, int num_sms) {
  // The tile's kernel must support these scales, this M and this epilogue.
  const TileConfig& tile = kTileConfigs[plan.tile];
  const Operand& b = plan.swap_ab ? p.lhs : p.rhs;
  if (b.blocking == Blocking::kRow && !tile.column_scales) return false;
  if (b.blocking == Blocking::kTile && tile.scales_by_wgmma()) return false;
  if (tile.n < kWgmmaM && !(plan.swap_ab && p.m <= tile.n)) return false;
  if (tile.is_bf16_only() && !FitsBf16OnlyKernel(p, plan)) return false;
  if (p.unquantized_lhs.values && !tile.can_quantize()) return false;

  // All other plans promote the blocks of K in order, and with the same float32 operations.
  if (p.batch_invariant && (plan.splits > 1 || tile.scales_by_wgmma())) return false;

  // The cluster must fit the GPU, and do one thing only.
  if (plan.cluster_size() > num_sms) return false;
  if (plan.multicast) return plan.splits == 1 && tile.m > kWgmmaM && !tile.can_quantize();
  if (plan.splits == 1) return true;

  // Split-K must finish in one wave. A cluster has to fit in one GPC of about 16 SMs, so larger
  // clusters leave more SMs unused.
  const double usable = plan.splits == 2 ? 1 : plan.splits <= 4 ? 0.9 : 0.8;
  return plan.splits <= CeilDiv(p.k, kBlock) &&
         TilingOf(p, plan, num_sms).cluster_tiles * plan.splits <= usable * num_sms;
}

double EstimateCycles(const Problem& p, const Plan& plan, int num_sms) {
  // Each wave pays for a mainloop and an epilogue. The next mainloop hides the stores, except for
  // the bytes that do not fit in the subtiles at once.
  const TileConfig& tile = kTileConfigs[plan.tile];
  const double m = p.m, n = p.n, accumulators = tile.m * tile.n;
  const bool reads_back = StoreModeFor(p) == StoreMode::kFused && !FitsFunctorKernel(p, plan);
  const double tile_bytes = accumulators * (reads_back ? 4 : BytesOf(p.out.type));
  const double exposed_bytes =
      std::max(0.0, tile_bytes - tile.m / kWgmmaM * tile.subtiles * kSubtileBytes);
  const int k_blocks = CeilDiv(p.k, kBlock) - (plan.splits - 1) * KBlocksPerSplit(p.k, plan);
  const double slowdown = plan.multicast || tile.m == kWgmmaM ? 1 : kSlowdownWithoutMulticast;
  const double per_wave = k_blocks * tile.stage_cycles * slowdown + kCyclesPerTile +
                          tile_bytes * kCyclesPerStagedByte + exposed_bytes * kCyclesPerStoredByte;

  // The launch pays once for stalls on memory, for the last tile's store, and for its clusters.
  // Multicast halves the stalls of the widest tiles.
  const double problem_bytes = p.batch * ((m + n) * p.k + m * n * BytesOf(p.out.type));
  const double split_k = kSplitKCycles + (plan.splits - 1) * accumulators * 4 * kCyclesPerSentByte;
  const double cluster = plan.multicast ? kMulticastCycles : plan.splits > 1 ? split_k : 0;
  const double stalls =
      problem_bytes * accumulators * kMemoryStallCycles / (plan.multicast && tile.n == 256 ? 2 : 1);
  const double once = stalls + tile_bytes * kCyclesPerStoredByte + cluster;
  return TilingOf(p, plan, num_sms).waves * per_wave + once;
}

// The group sizes are on the device, so choices go by their mean.
int SpansOf(const Problem& p) { return std::min(p.groups.grouped_spans(), p.m); }

Plan WithMGroupedTile(const Problem& p, int tile, int num_sms) {
  const bool pairs = CeilDiv(p.n, kTileConfigs[tile].n) % 2 == 0 && num_sms > 1;
  const bool is_tall = p.m / SpansOf(p) >= kMinRowsForMulticast;
  return {.tile = tile, .multicast = tile == kTile128x256 && is_tall && pairs};
}

Plan ChooseMGroupedTile(const Problem& p, int num_sms) {
  const int spans = SpansOf(p);
  const int64_t tiles_n = CeilDiv(p.n, kTileConfigs[kTile128x256].n);
  // The wide tile needs two waves of work. On average, a group's last tile is half empty.
  const bool fills_wide = p.n > kBlock && (p.m / kBlock + spans / 2) * tiles_n >= 2 * num_sms;
  const int tile = p.m / spans <= kMaxRowsForSmallTile ? kTile64x64
                   : fills_wide                        ? kTile128x256
                                                       : kTile128x128;
  return WithMGroupedTile(p, tile, num_sms);
}

// An operand in 128x128 blocks becomes B, which then needs no scale for each column.
Plan ChooseKGroupedTile(const Problem& p, int num_sms) {
  const bool lhs_128x128 = p.lhs.blocking == Blocking::kTile;
  const bool rhs_128x128 = p.rhs.blocking == Blocking::kTile;
  Plan plan{.tile = lhs_128x128 || rhs_128x128 ? kTile128x256 : kTile128x256ColumnScales,
            .swap_ab = lhs_128x128 && !rhs_128x128};
  plan.multicast = (plan.swap_ab ? p.n : p.m) > kBlock && num_sms > 1;
  return plan;
}

int RasterSwizzleFor(const Plan& plan) {
  return kRasterRows / (kTileConfigs[plan.tile].m << plan.multicast);
}

// Launches no more clusters than the waves need, because idle SMs leave more power to the others.
Plan WithDenseGrid(const Problem& p, Plan plan, int num_sms) {
  const Tiling tiling = TilingOf(p, plan, num_sms);
  const bool all_sms = plan.multicast && p.k < kShortK && tiling.waves > 1;
  plan.clusters = all_sms ? num_sms / 2 : CeilDiv(tiling.cluster_tiles, tiling.waves);
  plan.raster_swizzle = RasterSwizzleFor(plan);
  return plan;
}

// The host cannot count a grouped GEMM's work, so that takes every SM.
Plan WithGroupedGrid(Plan plan, int num_sms) {
  plan.splits = 1;
  plan.clusters = num_sms >> plan.multicast;
  plan.raster_swizzle = RasterSwizzleFor(plan);
  return plan;
}

// A dense GEMM has few enough candidates to estimate them all.
Plan ChooseAmong(int first_tile, int end_tile, const Problem& problem, int num_sms) {
  Plan best{};
  double least = std::numeric_limits<double>::infinity();
  for (int tile = first_tile; tile < end_tile; ++tile) {
    for (const bool swap_ab : {false, true}) {
      for (const bool multicast : {false, true}) {
        for (int splits = 1; splits <= kTileConfigs[tile].max_splits(); ++splits) {
          const Plan plan{tile, swap_ab, multicast, splits};
          if (!CanImplement(problem, plan, num_sms)) continue;
          if (const double cycles = EstimateCycles(problem, plan, num_sms); cycles < least) {
            least = cycles, best = plan;
          }
        }
      }
    }
  }
  return WithDenseGrid(problem, best, num_sms);
}

}  // namespace

Plan FewTokensPlan(const Problem& problem, bool gated, int num_sms) {
  // The tall tile follows the short one. It quantizes half as much for each weight, which matters
  // only with many tokens, and it has a consumer for each of gate and up.
  const int tokens = problem.m > kMaxQuantizedRows ? kMaxFewTokens : kMaxQuantizedRows;
  const int short_tile = FindTileConfig(kWgmmaM, tokens, true, kDenseTiles);
  const bool may_be_tall = gated || tokens == kMaxFewTokens;
  return ChooseAmong(short_tile + gated, short_tile + may_be_tall + 1, problem, num_sms);
}

Plan WidePlan(const Problem& problem, int num_sms) {
  if (problem.grouping == Grouping::kM) {
    return WithGroupedGrid(WithMGroupedTile(problem, kTile128x256, num_sms), num_sms);
  }
  const int tile = problem.rhs.blocking == Blocking::kRow ? kTile128x256ColumnScales : kTile128x256;
  return WithDenseGrid(problem, {.tile = tile, .multicast = true, .splits = 1}, num_sms);
}

Plan ChoosePlan(const Problem& problem, int num_sms) {
  if (problem.grouping != Grouping::kNone) {
    const auto choose = problem.grouping == Grouping::kM ? ChooseMGroupedTile : ChooseKGroupedTile;
    return WithGroupedGrid(choose(problem, num_sms), num_sms);
  }
  return ChooseAmong(0, kDenseTiles, problem, num_sms);
}

}  // namespace jaxbf16::gemm
