// The way into the kernels.
#pragma once

#include <type_traits>

#include "kernels/sm90_gemm/plan.h"

namespace jaxbf16::gemm {

// For one pair of formats. left_e4m3.cu and left_e5m2.cu compile these, side by side.
template <Type kLeft, Type kRight>
cudaError_t LaunchIn(const Problem& problem, const Plan& plan, cudaStream_t stream);

cudaError_t LaunchRagged(const Problem& problem, const Plan& plan, cudaStream_t stream);

// Calls `use` with the formats of the left and the right operand, as constants.
template <typename Use>
cudaError_t WithFormats(const Problem& problem, const Plan& plan, Use use) {
  const auto with = [](const Operand& operand, auto inner) {
    return operand.type == Type::kE5M2 ? inner(std::integral_constant<Type, Type::kE5M2>{})
                                       : inner(std::integral_constant<Type, Type::kE4M3>{});
  };
  return with(plan.swapped ? problem.b : problem.a, [&](auto left) {
    return with(plan.swapped ? problem.a : problem.b, [&](auto right) { return use(left, right); });
  });
}

cudaError_t Launch(const Problem& problem, const Plan& plan, cudaStream_t stream);

}  // namespace jaxbf16::gemm
