// Instantiates the grouped kernels, and launches the one that a plan names.
#include "kernels/sm90_gemm/launch.cuh"
#include "kernels/sm90_gemm/tile_scheduler_grouped.cuh"

namespace jaxbf16::gemm {
namespace {

// Launches whichever of the listed tiles the plan names.
template <typename Scheduler, DType kTypeA, DType kTypeB, int kTile, int... kOtherTiles>
cudaError_t LaunchOneOf(const Problem& problem, const Plan& plan, cudaStream_t stream) {
  if (plan.tile == kTile) {
    using C = KernelConfig<kTile, kTypeA, kTypeB, EpilogueKind::kUnfused>;
    return LaunchKernel<C, Scheduler>(problem, plan, stream);
  }
  if constexpr (sizeof...(kOtherTiles) > 0) {
    return LaunchOneOf<Scheduler, kTypeA, kTypeB, kOtherTiles...>(problem, plan, stream);
  }
  return cudaErrorInvalidValue;
}

template <DType kTypeA, DType kTypeB>
cudaError_t LaunchGroupedTile(const Problem& problem, const Plan& plan, cudaStream_t stream) {
  if (problem.grouping == Grouping::kM) {
    return LaunchOneOf<MGroupedTileScheduler, kTypeA, kTypeB, kTile128x256, kTile128x128,
                       kTile64x64>(problem, plan, stream);
  }
  return LaunchOneOf<KGroupedTileScheduler, kTypeA, kTypeB, kTile128x256, kTile128x256ColumnScales>(
      problem, plan, stream);
}

}  // namespace

cudaError_t LaunchGrouped(const Problem& problem, const Plan& plan, cudaStream_t stream) {
  constexpr DType kE4M3 = DType::kE4M3, kE5M2 = DType::kE5M2;

  // Only the widest M-grouped tile has a bf16-only kernel.
  if (problem.grouping == Grouping::kM && plan.tile == kTile128x256 &&
      FitsBf16OnlyKernel(problem, plan)) {
    using C = KernelConfig<kTile128x256, kE4M3, kE4M3, EpilogueKind::kBf16Only>;
    return LaunchKernel<C, MGroupedTileScheduler>(problem, plan, stream);
  }

  const DType a = (plan.swap_ab ? problem.rhs : problem.lhs).type;
  const DType b = (plan.swap_ab ? problem.lhs : problem.rhs).type;
  if (a == kE5M2) {
    return b == kE5M2 ? LaunchGroupedTile<kE5M2, kE5M2>(problem, plan, stream)
                      : LaunchGroupedTile<kE5M2, kE4M3>(problem, plan, stream);
  }
  return b == kE5M2 ? LaunchGroupedTile<kE4M3, kE5M2>(problem, plan, stream)
                    : LaunchGroupedTile<kE4M3, kE4M3>(problem, plan, stream);
}

}  // namespace jaxbf16::gemm
