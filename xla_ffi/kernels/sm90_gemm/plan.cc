// Chooses a plan by a model of its cost, in cycles of a multiprocessor.
#include "kernels/sm90_gemm/plan.h"

#include <algorithm>
#include <limits>

namespace jaxbf16::gemm {
namespace {

// Fitted on an H100, to the fastest plans for some 300 shapes.
constexpr double kCyclesPerTile = 400, kCyclesToPair = 280, kCyclesToSplit = 800;
constexpr double kUnpairedSlowdown = 1.02;  // From the further reads of L2.

// Cycles for each byte that a multiprocessor stages, and that it stores or sends with no overlap.
constexpr double kToStage = 0.02, kToStore = 0.035, kToSend = 0.038;

// A larger tile leaves room for fewer stages, and so waits more for memory: so many cycles for each
// of its sums, and each byte of the problem, or half as many for pairs of the widest.
constexpr double kToWaitForMemory = 6e-9;

constexpr int kBandRows = 2048;  // With a wave of tiles, a band makes about a square.

// Means over the groups. Small ones mostly fit a tile of 64 rows, and pairs need two of 128.
constexpr int kMostRowsOfSmallGroups = 48, kFewestRowsToPair = 256;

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
  if (right.blocking == Blocking::kTile && shape.scales_by_wgmma()) return false;
  if (shape.columns < kSlab && !(plan.swapped && p.m <= shape.columns)) return false;
  if (shape.is_plain_only() && !IsPlain(p, plan)) return false;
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
  const double m = p.m, n = p.n, sums = shape.rows * shape.columns;
  const double bytes = sums * (ExitFor(p) == Exit::kThreads ? 4 : BytesOf(p.out.type));
  const double beyond_panels =
      std::max(0.0, bytes - shape.rows / kSlab * shape.panels * kPanelBytes);
  const int stages = CeilDiv(p.k, kBlock) - (plan.splits - 1) * BlocksPerPart(p.k, plan);
  const double slowdown = plan.paired || shape.rows == kSlab ? 1 : kUnpairedSlowdown;
  const double per_tile = stages * shape.stage_cycles * slowdown + kCyclesPerTile +
                          bytes * kToStage + beyond_panels * kToStore;

  const double problem_bytes = p.batch * ((m + n) * p.k + m * n * BytesOf(p.out.type));
  const double to_split = kCyclesToSplit + (plan.splits - 1) * sums * 4 * kToSend;
  const double to_cooperate = plan.paired ? kCyclesToPair : plan.splits > 1 ? to_split : 0;
  const double to_wait =
      problem_bytes * sums * kToWaitForMemory / (plan.paired && shape.columns == 256 ? 2 : 1);
  const double once = to_wait + bytes * kToStore + to_cooperate;
  return Cut(p, plan, multiprocessors).rounds * per_tile + once;
}

// The sizes are on the device, so this goes by their mean.
Plan ChooseForRows(const Problem& p, int multiprocessors) {
  const int spans = std::min(p.groups.grouped_spans(), p.m), mean = p.m / spans;
  const int64_t across = CeilDiv(p.n, kShapes[kWide].columns);
  // Two waves of wide tiles. A group's last tile is half empty, on average.
  const bool fills_wide =
      p.n > kBlock && (p.m / kBlock + spans / 2) * across >= 2 * multiprocessors;
  Plan plan{mean <= kMostRowsOfSmallGroups ? kSmall : fills_wide ? kWide : kSquare};
  plan.paired =
      plan.shape == kWide && mean >= kFewestRowsToPair && across % 2 == 0 && multiprocessors > 1;
  return plan;
}

// An operand in 128x128 blocks goes on the right.
Plan ChooseForDepth(const Problem& p, int multiprocessors) {
  const bool a_is_tiled = p.a.blocking == Blocking::kTile;
  const bool b_is_tiled = p.b.blocking == Blocking::kTile;
  Plan plan{.shape = a_is_tiled || b_is_tiled ? kWide : kWideByColumn,
            .swapped = a_is_tiled && !b_is_tiled};
  plan.paired = (plan.swapped ? p.n : p.m) > kBlock && multiprocessors > 1;
  return plan;
}

int BandFor(const Plan& plan) { return kBandRows / (kShapes[plan.shape].rows << plan.paired); }

}  // namespace

Plan Choose(const Problem& problem, int multiprocessors) {
  if (problem.ragged != Ragged::kNo) {
    const bool by_rows = problem.ragged == Ragged::kRows;
    Plan plan = (by_rows ? ChooseForRows : ChooseForDepth)(problem, multiprocessors);
    plan.splits = 1, plan.clusters = multiprocessors >> plan.paired, plan.band = BandFor(plan);
    return plan;
  }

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

  // No more clusters than the rounds need, for idle multiprocessors leave the others their power.
  // Wide tiles with a short K did better on all of them.
  const Tiling tiling = Cut(problem, best, multiprocessors);
  const bool takes_all = best.paired && problem.k < 2048 && tiling.rounds > 1;
  best.clusters = takes_all ? multiprocessors / 2 : CeilDiv(tiling.tiles, tiling.rounds);
  best.band = BandFor(best);
  return best;
}

}  // namespace jaxbf16::gemm
