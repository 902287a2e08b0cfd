// Chooses a plan by a model of its cost, in cycles of a multiprocessor.
#include "plan.h"

#include <algorithm>
#include <limits>

namespace jaxbf16::gemm {
namespace {

constexpr double kMemoryBytesPerCycle = 1700;  // Of the whole device.
constexpr double kLeavingBytesPerCycle = 25;   // Of one multiprocessor, to memory or to another.
constexpr double kCyclesPerTile = 300, kCyclesPerStagedSum = 0.04;
constexpr double kCyclesToPair = 300, kCyclesToSplit = 600;
constexpr double kUnpairedSlowdown = 1.04;  // From the further reads of L2.

constexpr int kBandRows = 2048;  // With a wave of tiles, a band makes about a square.

struct Tiling {
  int64_t tiles;   // Or pairs of them.
  int64_t rounds;  // Of the clusters, to get through those.
};

Tiling Cut(const Problem& p, const Plan& plan, int multiprocessors) {
  const Shape& shape = kShapes[plan.shape];
  const int64_t tiles = p.batch * CeilDiv(plan.swapped ? p.n : p.m, shape.rows << plan.paired) *
                        CeilDiv(plan.swapped ? p.m : p.n, shape.columns);
  return {tiles, CeilDiv(tiles, multiprocessors / plan.cluster_size())};
}

bool Serves(const Problem& p, const Plan& plan, int multiprocessors) {
  const Shape& shape = kShapes[plan.shape];
  const Operand& right = plan.swapped ? p.a : p.b;
  if (right.blocking == Blocking::kRow && !shape.column_scales) return false;
  if (shape.columns < kSlab && !(plan.swapped && p.m <= shape.columns)) return false;
  if (p.wide_a.values && !shape.can_quantize()) return false;
  if (plan.cluster_size() > multiprocessors) return false;
  if (plan.paired) return plan.splits == 1 && shape.rows > kSlab;
  if (plan.splits == 1) return true;

  // A split runs in one round. A cluster must fit in one group of 16 or so multiprocessors, so the
  // larger it is, the more of them it leaves over.
  const double usable = plan.splits == 2 ? 1 : plan.splits <= 4 ? 0.9 : 0.8;
  return plan.splits <= CeilDiv(p.k, kBlock) &&
         Cut(p, plan, multiprocessors).tiles * plan.splits <= usable * multiprocessors;
}

double Cycles(const Problem& p, const Plan& plan, int multiprocessors) {
  const Shape& shape = kShapes[plan.shape];
  const double sums = shape.rows * shape.columns, bytes = sums * BytesOf(p.out.type);
  const double unstaged_bytes =
      std::max(0.0, bytes - shape.rows / kSlab * shape.panels * kPanelBytes);
  const int stages = CeilDiv(p.k, kBlock) - (plan.splits - 1) * BlocksPerPart(p.k, plan.splits);
  const double slowdown = plan.paired || shape.rows == kSlab ? 1 : kUnpairedSlowdown;
  const double per_tile = stages * shape.stage_cycles * slowdown + kCyclesPerTile +
                          sums * kCyclesPerStagedSum + unstaged_bytes / kLeavingBytesPerCycle;
  const double computing = Cut(p, plan, multiprocessors).rounds * per_tile;

  const double m = p.m, n = p.n;
  const double moving =
      p.batch * ((m + n) * p.k + m * n * BytesOf(p.out.type)) / kMemoryBytesPerCycle;
  const double overlapped = std::max(computing, moving) + std::min(computing, moving) / 4;

  // Nothing hides the last tile's way out, nor that of the parts of a split.
  const double leaving = (bytes + (plan.splits - 1) * sums * 2.5) / kLeavingBytesPerCycle;
  return overlapped + leaving + plan.paired * kCyclesToPair + (plan.splits > 1) * kCyclesToSplit;
}

}  // namespace

Plan Choose(const Problem& problem, int multiprocessors) {
  Plan best{};
  double least = std::numeric_limits<double>::infinity();
  for (int shape = 0; shape < static_cast<int>(kShapes.size()); ++shape) {
    for (const bool swapped : {false, true}) {
      for (const bool paired : {false, true}) {
        for (int splits = 1; splits <= kShapes[shape].most_splits(); ++splits) {
          const Plan plan{shape, swapped, paired, splits};
          if (!Serves(problem, plan, multiprocessors)) continue;
          if (const double cycles = Cycles(problem, plan, multiprocessors); cycles < least) {
            least = cycles, best = plan;
          }
        }
      }
    }
  }

  // No more clusters than the rounds need: idle multiprocessors leave the others their power.
  const Tiling tiling = Cut(problem, best, multiprocessors);
  best.clusters = CeilDiv(tiling.tiles, tiling.rounds);
  best.band = kBandRows / (kShapes[best.shape].rows << best.paired);
  return best;
}

}  // namespace jaxbf16::gemm
