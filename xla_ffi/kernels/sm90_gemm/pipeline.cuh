// The shared memory through which a tile's operands and results pass.
#pragma once

#include <algorithm>

#include "kernels/sm90_gemm/plan.h"
#include "kernels/sm90_gemm/ptx.cuh"

namespace jaxbf16::gemm {

inline constexpr int kMostSharedBytes = 227 * 1024;

// Which results a kernel can write.
enum class Results {
  kPlain,  // Those of `IsPlain`.
  kBare,   // Those of ragged products: no `Finish`, and no split K.
  kAny,
};

// What is known of a kernel when it is compiled.
template <int kShape, Type kLeftType, Type kRightType, Results kResults>
struct Config {
  static constexpr Type kLeft = kLeftType, kRight = kRightType;
  static constexpr int kRows = kShapes[kShape].rows, kColumns = kShapes[kShape].columns;
  static constexpr int kPanels = kShapes[kShape].panels;
  static constexpr bool kColumnScales = kShapes[kShape].column_scales;
  static constexpr bool kScalesByWgmma = kShapes[kShape].scales_by_wgmma();
  static constexpr bool kPlain = kResults == Results::kPlain;
  static constexpr bool kCanFinish = kResults == Results::kAny;
  static constexpr bool kCanSplit = kResults != Results::kBare && kShapes[kShape].most_splits() > 1;
  static constexpr bool kCanSkipCopy = kResults != Results::kBare && kColumns <= kSlab;
  static constexpr bool kReleasesFirst = kRows > kColumns;  // As measured. See `FinishStage`.
  static constexpr bool kCanQuantize = kShapes[kShape].can_quantize();

  static constexpr int kWarpgroups = kRows / kSlab;  // Those that multiply.
  static constexpr int kHelperWarps = kCanQuantize ? 12 : 4;
  static constexpr int kThreads = kWarpgroups * kWarpgroup + kHelperWarps * kWarp;

  // The columns of one wgmma: as many as the registers hold beside the sums.
  static constexpr int kStep = kScalesByWgmma    ? (kColumns == 256 ? 88 : 96)
                               : kColumns == 256 ? 128
                                                 : kColumns;

  // A tile of 192 columns may start in the middle of a 128x128 block.
  static constexpr int kColumnsPerScale = kColumnScales ? 1 : kColumns % kBlock ? 64 : kBlock;
  static constexpr int kRightScales = kScalesByWgmma ? 4 * kColumns : kColumns / kColumnsPerScale;

  static constexpr int kScaleBytes = 4 * (kRows + std::max(kRightScales, 4));
  static constexpr int kStageBytes = (kRows + kColumns) * kBlock;
  static constexpr int kBarrierBytes = 256;  // At most.
  static constexpr int kRingBytes =
      kMostSharedBytes - kWarpgroups * kPanels * kPanelBytes - kBarrierBytes;
  static constexpr int kMostStages = 10;  // Deeper rings were no faster.
  static constexpr int kStages =
      std::min(kMostStages, (kRingBytes - kScaleBytes) / (kStageBytes + kScaleBytes));

  static_assert(kRows % kSlab == 0 && kColumns % 16 == 0,
                "operands, and a pair's halves of the right one, start where the swizzle does");
  static_assert(kWarpgroups <= 2, "helper warps and numbered barriers are dealt out for two");
  static_assert(kStages >= 2, "a warp may wait for the next stage before it hands one back");
};

// A thread reads the scales of its two rows at once, and those of its columns four at a time.
__device__ inline int PlaceOfRow(uint32_t r) { return r / 16 * 16 + r % 8 * 2 + r / 8 % 2; }
__device__ inline int PlaceOfColumn(uint32_t c) {
  return c / 16 * 16 + c % 8 / 2 * 4 + c / 8 % 2 * 2 + c % 2;
}

template <typename C>
struct Shared {
  // Each stage holds 128 elements of K.
  struct {
    uint8_t left[C::kRows * kBlock];
    uint8_t right[C::kColumns * kBlock];
  } stages[C::kStages];
  uint8_t panels[C::kWarpgroups][C::kPanels * kPanelBytes];

  // One more than there are stages, for a stage is handed back before its last scales are read.
  struct alignas(16) {
    float right[C::kRightScales];
    alignas(16) float left[C::kRows];
  } scales[C::kStages + 1];

  uint64_t full[C::kStages], empty[C::kStages];
  uint64_t panels_full[C::kWarpgroups], panels_empty[C::kWarpgroups];
  uint64_t parts_arrived[C::kWarpgroups];
};

// memcheck takes the scales that a wgmma reads twice for twice as many, and wants room for those.
template <typename C>
inline constexpr int kSharedBytes = C::kScalesByWgmma ? kMostSharedBytes : sizeof(Shared<C>);

// Where a warp is in the ring.
template <typename C>
struct Position {
  uint32_t stage = 0, parity = 0, scales = 0;

  __device__ void Advance() {
    if (++stage == C::kStages) stage = 0, parity ^= 1;
    if (++scales == C::kStages + 1) scales = 0;
  }
};

}  // namespace jaxbf16::gemm
