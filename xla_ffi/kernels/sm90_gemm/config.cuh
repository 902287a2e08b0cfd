// The compile-time constants of one GEMM kernel. Templates take them as `C`.
#pragma once

#include <algorithm>
#include <type_traits>

#include "kernels/sm90_gemm/plan.h"
#include "kernels/sm90_gemm/ptx.cuh"

namespace jaxbf16::gemm {

inline constexpr int kMaxSmemBytes = 227 * 1024;

// Which paths of the epilogue are compiled into a kernel.
enum class EpilogueKind {
  kBf16Only,  // It serves the problems that pass `FitsBf16OnlyKernel`.
  kUnfused,   // It serves any output type, but has no `StoreMode::kFused` and no split-K.
  kGeneral,
};

// How the producers make up a tile's operands.
enum class OperandKind {
  kPlain,
  kSummed,  // Several pairs of operands follow each other along K.
  kGated,   // B has two halves, which are the same 128 rows of a gate's weight and of up's.
};

// See epilogue_functors.cuh for what a functor has.
struct NoFunctor {
  static constexpr int kExtraSubtiles = 0;
};

// Only the functors of epilogue_experts.cuh have a `Shared`, and their kernels gather A.
template <typename Functor, typename = void>
inline constexpr bool kIsOfExperts = false;
template <typename Functor>
inline constexpr bool kIsOfExperts<Functor, std::void_t<typename Functor::Shared>> = true;

template <int kTile, DType kA, DType kB, EpilogueKind kEpilogue,
          OperandKind kOperands = OperandKind::kPlain, typename EpilogueFunctor = NoFunctor>
struct KernelConfig {
  using Functor = EpilogueFunctor;

  // The operands and the tile.
  static constexpr DType kTypeA = kA, kTypeB = kB;
  static constexpr int kTileM = kTileConfigs[kTile].m, kTileN = kTileConfigs[kTile].n;
  static constexpr int kSubtiles = kTileConfigs[kTile].subtiles + Functor::kExtraSubtiles;
  static constexpr bool kColumnScales = kTileConfigs[kTile].column_scales;
  static constexpr bool kScalesByWgmma = kTileConfigs[kTile].scales_by_wgmma();
  static constexpr bool kSummed = kOperands == OperandKind::kSummed;
  static constexpr bool kGated = kOperands == OperandKind::kGated;
  static constexpr bool kGathers = kIsOfExperts<Functor>;
  static constexpr int kPartsOfA = kSummed ? kMaxTerms : 1, kPartsOfB = kGated ? 2 : kPartsOfA;

  // The optional paths.
  static constexpr bool kHasFunctor = !std::is_same_v<Functor, NoFunctor>;
  static constexpr bool kBf16Only = kEpilogue == EpilogueKind::kBf16Only;
  static constexpr bool kCanFuse = kEpilogue == EpilogueKind::kGeneral;
  static constexpr bool kCanSplitK =
      kEpilogue != EpilogueKind::kUnfused && kTileConfigs[kTile].max_splits() > 1;
  static constexpr bool kCanBypassTma = kEpilogue != EpilogueKind::kUnfused && kTileN <= kWgmmaM;
  static constexpr bool kCanQuantize = kTileConfigs[kTile].can_quantize();
  static constexpr bool kInputMayBePending = false;  // Whether an overlapping kernel may write x.
  static constexpr bool kReleasesBeforeWait = kTileM > kTileN;  // See `Mainloop::ReleaseStage`.

  // The warps. kConsumers counts warpgroups, and kProducerWarps includes the store warps.
  static constexpr int kConsumers = kTileM / kWgmmaM;
  static constexpr int kProducerWarps = kCanQuantize ? 12 : 4;
  static constexpr int kThreads = kConsumers * kWarpgroup + kProducerWarps * kWarp;

  // One wgmma is as wide as the registers allow, beside the tile's accumulators.
  static constexpr int kWgmmaN = kScalesByWgmma  ? (kTileN == 256 ? 88 : 96)
                                 : kTileN == 256 ? 128
                                                 : kTileN;

  // B's scales in one stage. A 192-column tile may start in the middle of a 128x128 block, so it
  // keeps a scale for every 64 columns. A tf32 wgmma reads four floats for each column.
  static constexpr int kColumnsPerScale = kColumnScales ? 1 : kTileN % kBlock ? 64 : kBlock;
  static constexpr int kScalesB = kScalesByWgmma ? 4 * kTileN : kTileN / kColumnsPerScale;

  // The pipeline gets the smem that the epilogue and the mbarriers leave.
  static constexpr int kScaleBytes = 4 * (kTileM + std::max(kScalesB, 4));
  static constexpr int kStageBytes = (kTileM + kTileN) * kBlock;
  static constexpr int kMaxBarrierBytes = 256;
  static constexpr int kPipelineBytes =
      kMaxSmemBytes - kConsumers * kSubtiles * kSubtileBytes - kMaxBarrierBytes;
  static constexpr int kMaxStages = 10;  // A deeper pipeline is no faster.
  static constexpr int kStages =
      std::min(kMaxStages, (kPipelineBytes - kScaleBytes) / (kStageBytes + kScaleBytes));

  static_assert(kTileM % kWgmmaM == 0 && kTileN % 16 == 0,
                "A, B and each multicast half of B must start where the swizzle pattern does");
  static_assert(!(kHasFunctor || kGated) || kTile == kTile128x256, "these count on 256 columns");
  static_assert(kConsumers <= 2, "there are store warps and named barriers for two consumers");
  static_assert(kStages >= 2, "a consumer may wait for the next stage before it releases this one");
};

}  // namespace jaxbf16::gemm
