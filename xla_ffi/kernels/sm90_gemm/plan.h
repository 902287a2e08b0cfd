// The shapes of tile that are compiled, and how a problem is cut into them.
#pragma once

#include <algorithm>
#include <array>

#include "kernels/sm90_gemm/problem.h"

namespace jaxbf16::gemm {

inline constexpr int kSlab = 64;                 // The rows of one wgmma, and so of a warpgroup.
inline constexpr int kPanelBytes = kSlab * 128;  // Results leave in panels of 128-byte rows.
inline constexpr int kMostQuantizedRows = 16;    // Of an a that the kernel quantizes itself.

// wgmma's left operand spans a tile's rows, and its right operand the columns. The left one may
// have a scale for each row at no cost.
struct Shape {
  int rows, columns;
  bool column_scales;  // So may the right one, at a cost. See promotion.cuh.
  int panels;          // Of shared memory, for each warpgroup.
  int stage_cycles;    // For 128 elements of K, as measured on an H100.

  // The parts of a split K meet in the panels.
  constexpr int most_splits() const { return 1 + panels * kPanelBytes / (kSlab * columns * 4); }
  constexpr bool scales_by_wgmma() const { return column_scales && columns > 128; }
  constexpr bool is_plain_only() const { return panels < 2; }  // A float32 square takes two.
  constexpr bool can_quantize() const { return columns == kMostQuantizedRows; }
};

inline constexpr std::array<Shape, 10> kShapes = {{
    {128, 256, false, 4, 1120},
    {128, 192, false, 3, 905},
    {128, 128, false, 4, 720},
    {128, 64, false, 2, 420},
    {64, 64, false, 6, 305},
    {128, 256, true, 4, 1320},
    {128, 192, true, 3, 1030},
    {128, 128, true, 4, 800},
    {64, 16, true, 2, 240},
    {128, 64, false, 1, 419},  // The panel that it lacks makes room for a stage.
}};

// The first of kShapes that matches. For a constant, finding none is an error of compilation.
constexpr int FindShape(int rows, int columns, bool column_scales) {
  for (int i = 0;; ++i) {
    const Shape& s = kShapes.at(i);
    if (s.rows == rows && s.columns == columns && s.column_scales == column_scales) return i;
  }
}

// Those that ragged products use.
inline constexpr int kWide = FindShape(128, 256, false), kSquare = FindShape(128, 128, false);
inline constexpr int kSmall = FindShape(64, 64, false), kWideByColumn = FindShape(128, 256, true);

struct Plan {
  int shape;     // In kShapes.
  bool swapped;  // b is on the left, so tiles are transposed on their way out.
  bool paired;   // Two blocks take tiles one above the other, and each loads half of the right.
  int splits;    // So many blocks take parts of one tile's K.
  int clusters;  // Of the blocks that work together in either way.
  int band;      // Tiles are taken column by column, within bands of so many tiles or pairs.

  constexpr int cluster_size() const { return paired ? 2 : splits; }
};

// The blocks of K in each part of a split but the last. That takes the rest, which is more, so that
// the other parts travel while it finishes. The lead grows with their size, but stays small.
inline int BlocksPerPart(int k, const Plan& plan) {
  const int blocks = CeilDiv(k, kBlock);
  const int lead = std::min({kShapes[plan.shape].columns / 16, 4, blocks / 14});
  return plan.splits == 1 ? blocks : (blocks - lead) / plan.splits;
}

// How the panels reach the result.
enum class Exit : int32_t {
  kCopy,     // The copy engine stores the panels, while the next tile is multiplied.
  kCopyAdd,  // It adds them to a float32 result.
  kThreads,  // The warpgroup reads them back, and `Finish`es them. This serves any result.
};

inline Exit ExitFor(const Problem& p) {
  const Result& out = p.out;
  const bool aligned = int64_t{p.n} * BytesOf(out.type) % 16 == 0;
  if (!aligned || out.bias || out.gelu) return Exit::kThreads;
  if (!out.addend) return Exit::kCopy;
  return out.addend == out.values && out.type == Type::kF32 ? Exit::kCopyAdd : Exit::kThreads;
}

// The commonest products get kernels with no other way out, which are up to 0.5% faster.
inline bool IsPlain(const Problem& p, const Plan& plan) {
  const bool narrow = kShapes[plan.shape].columns < kSlab;
  const bool in_e4m3 = p.a.type == Type::kE4M3 && p.b.type == Type::kE4M3;
  return in_e4m3 && ExitFor(p) == Exit::kCopy && p.out.type == Type::kBf16 &&
         plan.swapped == narrow;
}

// The plan that should be fastest on so many multiprocessors. Nothing is timed, so a problem
// always gets the same one.
Plan Choose(const Problem& problem, int multiprocessors);

}  // namespace jaxbf16::gemm
