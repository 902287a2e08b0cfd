// The kernels of ragged products.
#include "kernels/sm90_gemm/launch.cuh"
#include "kernels/sm90_gemm/tile_scheduler_grouped.cuh"

namespace jaxbf16::gemm {
namespace {

template <typename Scheduler, Type kLeft, Type kRight, int kShape, int... kOthers>
cudaError_t LaunchOneOf(const Problem& problem, const Plan& plan, cudaStream_t stream) {
  if (plan.shape == kShape) {
    using C = Config<kShape, kLeft, kRight, Results::kBare>;
    return LaunchWith<C, Scheduler>(problem, plan, stream);
  }
  if constexpr (sizeof...(kOthers) > 0) {
    return LaunchOneOf<Scheduler, kLeft, kRight, kOthers...>(problem, plan, stream);
  }
  return cudaErrorInvalidValue;
}

}  // namespace

cudaError_t LaunchRagged(const Problem& problem, const Plan& plan, cudaStream_t stream) {
  if (problem.ragged == Ragged::kRows && plan.shape == kWide && IsPlain(problem, plan)) {
    using C = Config<kWide, Type::kE4M3, Type::kE4M3, Results::kPlain>;
    return LaunchWith<C, RowGroupScheduler>(problem, plan, stream);
  }
  return WithFormats(problem, plan, [&](auto left, auto right) {
    constexpr Type kLeft = decltype(left)::value, kRight = decltype(right)::value;
    const auto launch = problem.ragged == Ragged::kRows
                            ? LaunchOneOf<RowGroupScheduler, kLeft, kRight, kWide, kSquare, kSmall>
                            : LaunchOneOf<DepthGroupScheduler, kLeft, kRight, kWide, kWideByColumn>;
    return launch(problem, plan, stream);
  });
}

}  // namespace jaxbf16::gemm
