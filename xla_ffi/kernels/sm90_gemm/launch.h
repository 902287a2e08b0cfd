// The host's entry points to the GEMM. A plan is the one that `ChoosePlan` gave for the problem.
#pragma once

#include <vector>

#include "kernels/quantize/quantize.h"
#include "kernels/sm90_gemm/plan.h"

namespace jaxbf16::gemm {

// The dense kernels are in two files, by the format of operand A, so that they compile in parallel.
cudaError_t LaunchDenseE4M3(const Problem& problem, const Plan& plan, cudaStream_t stream);
cudaError_t LaunchDenseE5M2(const Problem& problem, const Plan& plan, cudaStream_t stream);
cudaError_t LaunchBiasAddendGelu(const Problem& problem, const Plan& plan, cudaStream_t stream);

inline cudaError_t LaunchDense(const Problem& problem, const Plan& plan, cudaStream_t stream) {
  if (FitsFunctorKernel(problem, plan)) return LaunchBiasAddendGelu(problem, plan, stream);
  const Operand& a = plan.swap_ab ? problem.rhs : problem.lhs;
  return a.type == DType::kE5M2 ? LaunchDenseE5M2(problem, plan, stream)
                                : LaunchDenseE4M3(problem, plan, stream);
}

cudaError_t LaunchGrouped(const Problem& problem, const Plan& plan, cudaStream_t stream);

// Launches a K-grouped problem of one example, whose table is ready. N must be a multiple of 4.
cudaError_t LaunchBalanced(const Problem& problem, const Balancing& balancing, int num_sms,
                           cudaStream_t stream);

// Launches up to kMaxTerms problems that pass `FitsFewTokensKernel`. They differ in rhs, N and the
// result alone.
cudaError_t LaunchFewTokens(const std::vector<Problem>& products, int num_sms, cudaStream_t stream);

// Stores `silu(gate) * up` as the gate's result, which is the lhs of `down`. The launch for `down`
// overlaps the first.
cudaError_t LaunchFewTokensSwiglu(const Problem& gate, const Problem& up, const Problem& down,
                                  int num_sms, cudaStream_t stream);

// Does the same for each choice of a layer of experts, on one row. The problems are
// `batch_invariant`, and their batch is the choices. Results of invalid choices are left unwritten.
cudaError_t LaunchFewChoicesSwiglu(const Problem& gate, const Problem& up, const Problem& down,
                                   const Routing& routing, int num_sms, cudaStream_t stream);

// The fused GEMMs follow. Each problem is one matrix, with lhs in 1x128 blocks, rhs in 128x128
// blocks of e4m3, and rows of the result that are aligned to 16 bytes.

// Adds up to kMaxTerms products in the accumulators. They differ in their operands and K alone.
// If lhs is in e4m3, rhs may be in 1x128 blocks too.
cudaError_t LaunchSum(const std::vector<Problem>& terms, int num_sms, cudaStream_t stream);

// Quantizes `silu(gate) * up`, of two products with one lhs in e4m3. It also stores those in bf16,
// unless their results have no values. N must be a multiple of 16.
cudaError_t LaunchSwiglu(const Problem& gate, const Problem& up, const SwigluOutput& hidden,
                         int num_sms, cudaStream_t stream);

// Quantizes a SwiGLU's gradients from dh, the product, which is not stored. All formats are e4m3,
// M and N are multiples of 128, and each gradient has 1x128 blocks and column-major 128x1 blocks.
cudaError_t LaunchSwigluGradients(const Problem& dh, const quantize::SwigluGradients& gradients,
                                  quantize::Grid grid, int num_sms, cudaStream_t stream);

// Reduces the logits for a softmax, with lhs in e4m3. Unless the result has no values, it gets the
// terms of the sums in bf16, each times the derivative of the soft cap.
cudaError_t LaunchSoftmax(const Problem& problem, const SoftmaxOutput& softmax, int num_sms,
                          cudaStream_t stream);

// The GEMMs of `moe` follow. They are like the fused ones, but M-grouped by the table of a sort,
// with N and K in whole blocks and results in bf16. Where there is a `token_of_row`, the values of
// lhs are tokens, and only its scales are in the order of the rows.

cudaError_t LaunchExpertSum(const std::vector<Problem>& terms, int num_sms, cudaStream_t stream);

// It also stores gate and up, unless `products` has no values.
cudaError_t LaunchExpertSwiglu(const Problem& gate, const Problem& up, const int32_t* token_of_row,
                               const ExpertProducts& products, const SwigluOutput& hidden,
                               int num_sms, cudaStream_t stream);

// The gradients take the format of lhs. They and the hidden activation are multiplied by the
// routing weights, and their padding is zeros.
cudaError_t LaunchExpertSwigluGradients(const Problem& dh, const int32_t* token_of_row,
                                        const ExpertProducts& products,
                                        const RoutingWeights& routing,
                                        const quantize::SwigluGradients& gradients,
                                        quantize::Grid grid, int num_sms, cudaStream_t stream);

}  // namespace jaxbf16::gemm
