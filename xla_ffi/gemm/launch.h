// The way into the kernels.
#pragma once

#include "plan.h"

namespace jaxbf16::gemm {

// For one pair of formats. left_e4m3.cu and left_e5m2.cu compile these, side by side.
template <Type kLeft, Type kRight>
cudaError_t LaunchIn(const Problem& problem, const Plan& plan, cudaStream_t stream);

cudaError_t Launch(const Problem& problem, const Plan& plan, cudaStream_t stream);

}  // namespace jaxbf16::gemm
