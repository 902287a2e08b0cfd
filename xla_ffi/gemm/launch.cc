#include "launch.h"

namespace jaxbf16::gemm {

cudaError_t Launch(const Problem& problem, const Plan& plan, cudaStream_t stream) {
  constexpr Type k4 = Type::kE4M3, k5 = Type::kE5M2;
  const bool left_is_5 = (plan.swapped ? problem.b : problem.a).type == k5;
  const bool right_is_5 = (plan.swapped ? problem.a : problem.b).type == k5;
  const auto launch = left_is_5 ? (right_is_5 ? LaunchIn<k5, k5> : LaunchIn<k5, k4>)
                                : (right_is_5 ? LaunchIn<k4, k5> : LaunchIn<k4, k4>);
  return launch(problem, plan, stream);
}

}  // namespace jaxbf16::gemm
