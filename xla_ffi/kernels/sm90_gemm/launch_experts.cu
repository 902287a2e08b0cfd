// Instantiates and launches the GEMMs of `moe`.
#include "kernels/sm90_gemm/launch.cuh"
#include "kernels/sm90_gemm/tile_scheduler_grouped.cuh"

namespace jaxbf16::gemm {
namespace {

constexpr DType kE4M3 = DType::kE4M3, kE5M2 = DType::kE5M2;

template <DType kTypeA, OperandKind kOperands, typename Functor = NoFunctor>
using ExpertParams = KernelParams<
    KernelConfig<kTile128x256, kTypeA, kE4M3, EpilogueKind::kBf16Only, kOperands, Functor>,
    MGroupedTileScheduler>;

template <typename Params>
cudaError_t MakeGatheringParams(const Problem& p, const Plan& plan, const int32_t* token_of_row,
                                const ExpertProducts& products, Params& params) {
  RETURN_IF_FAILED(MakeKernelParams(p, plan, params));
  params.gather = {static_cast<const uint8_t*>(p.lhs.values), token_of_row, uint32_t(p.k)};
  params.products = products;
  return cudaSuccess;
}

template <DType kTypeA>
cudaError_t LaunchGradientsAs(const Problem& dh, const int32_t* token_of_row,
                              const ExpertProducts& products, const RoutingWeights& routing,
                              const quantize::SwigluGradients& gradients, quantize::Grid grid,
                              int num_sms, cudaStream_t stream) {
  using Functor = ExpertSwigluGradients<kTypeA == kE5M2 ? __NV_E5M2 : __NV_E4M3>;
  const Plan plan = WidePlan(dh, num_sms);
  ExpertParams<kTypeA, OperandKind::kPlain, Functor> params{};
  RETURN_IF_FAILED(MakeGatheringParams(dh, plan, token_of_row, products, params));
  params.routing = routing, params.problems = gradients, params.grid = grid;
  return LaunchWith(params, dh, plan, stream);
}

}  // namespace

cudaError_t LaunchExpertSum(const std::vector<Problem>& terms, int num_sms, cudaStream_t stream) {
  const auto launch = terms[0].lhs.type == kE5M2
                          ? LaunchSumWith<ExpertParams<kE5M2, OperandKind::kSummed>>
                          : LaunchSumWith<ExpertParams<kE4M3, OperandKind::kSummed>>;
  return launch(terms, num_sms, stream);
}

cudaError_t LaunchExpertSwiglu(const Problem& gate, const Problem& up, const int32_t* token_of_row,
                               const ExpertProducts& products, const SwigluOutput& hidden,
                               int num_sms, cudaStream_t stream) {
  const Problem both = InterleavedWithUp(gate);
  const Plan plan = WidePlan(both, num_sms);
  ExpertParams<kE4M3, OperandKind::kGated, ExpertSwiglu> params{};
  RETURN_IF_FAILED(MakeGatheringParams(gate, plan, token_of_row, products, params));
  RETURN_IF_FAILED(SetPartOfB(params, 0, gate, kBlock));
  RETURN_IF_FAILED(SetPartOfB(params, 1, up, kBlock));
  params.hidden = hidden, params.columns = gate.n, params.stores_products = products.values;
  RETURN_IF_FAILED(
      MakeTensorMap(params.of_hidden, hidden.values, kE4M3, 1, gate.m, gate.n, kWgmmaM));
  return LaunchWith(params, both, plan, stream);
}

cudaError_t LaunchExpertSwigluGradients(const Problem& dh, const int32_t* token_of_row,
                                        const ExpertProducts& products,
                                        const RoutingWeights& routing,
                                        const quantize::SwigluGradients& gradients,
                                        quantize::Grid grid, int num_sms, cudaStream_t stream) {
  const auto launch = dh.lhs.type == kE5M2 ? LaunchGradientsAs<kE5M2> : LaunchGradientsAs<kE4M3>;
  return launch(dh, token_of_row, products, routing, gradients, grid, num_sms, stream);
}

}  // namespace jaxbf16::gemm
