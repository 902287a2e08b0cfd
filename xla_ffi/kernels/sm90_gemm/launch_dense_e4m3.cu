// Instantiates the dense kernels whose operand A is in e4m3.
#include "kernels/sm90_gemm/launch.cuh"

namespace jaxbf16::gemm {

cudaError_t LaunchDenseE4M3(const Problem& problem, const Plan& plan, cudaStream_t stream) {
  const Operand& b = plan.swap_ab ? problem.lhs : problem.rhs;
  return b.type == DType::kE5M2
             ? LaunchDenseTile<DType::kE4M3, DType::kE5M2>(problem, plan, stream)
             : LaunchDenseTile<DType::kE4M3, DType::kE4M3>(problem, plan, stream);
}

}  // namespace jaxbf16::gemm
