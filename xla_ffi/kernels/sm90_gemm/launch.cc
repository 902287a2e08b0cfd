#include "kernels/sm90_gemm/launch.h"

namespace jaxbf16::gemm {

cudaError_t Launch(const Problem& problem, const Plan& plan, cudaStream_t stream) {
  if (problem.ragged != Ragged::kNo) return LaunchRagged(problem, plan, stream);
  return WithFormats(problem, plan, [&](auto left, auto right) {
    return LaunchIn<decltype(left)::value, decltype(right)::value>(problem, plan, stream);
  });
}

}  // namespace jaxbf16::gemm
