// The host's entry points to the GEMM. Each takes the plan that `ChoosePlan` gave for its problem.
#pragma once

#include "kernels/sm90_gemm/plan.h"

namespace jaxbf16::gemm {

// The dense kernels are in two files, by the format of operand A, so that they compile in parallel.
cudaError_t LaunchDenseE4M3(const Problem& problem, const Plan& plan, cudaStream_t stream);
cudaError_t LaunchDenseE5M2(const Problem& problem, const Plan& plan, cudaStream_t stream);

inline cudaError_t LaunchDense(const Problem& problem, const Plan& plan, cudaStream_t stream) {
  const Operand& a = plan.swap_ab ? problem.rhs : problem.lhs;
  return a.type == DType::kE5M2 ? LaunchDenseE5M2(problem, plan, stream)
                                : LaunchDenseE4M3(problem, plan, stream);
}

cudaError_t LaunchGrouped(const Problem& problem, const Plan& plan, cudaStream_t stream);

}  // namespace jaxbf16::gemm
