// The launches of the GEMM for a few tokens.
#include "kernels/sm90_gemm/few_tokens_kernel.cuh"
#include "kernels/sm90_gemm/launch.cuh"

namespace jaxbf16::gemm {
namespace {

struct Launch {
  Problem whole;  // As the scheduler sees it.
  Plan plan;
  FewTokensParams params;
};

// Each weight is a stack of so many `matrices`.
cudaError_t Prepare(const std::vector<Problem>& products, bool gated, int matrices, int num_sms,
                    Launch& launch) {
  auto& [whole, plan, params] = launch = {products[0]};
  whole.n = 0;
  for (Problem p : products) {
    whole.n += CeilDiv(p.n, kWgmmaM) * kWgmmaM;
    p.batch = matrices;
    RETURN_IF_FAILED(MakeOperandMaps(params.maps[params.count], p.rhs, p, p.n, kWgmmaM));
    params.weights[params.count++] = {static_cast<const uint8_t*>(p.rhs.values), p.rhs.scales,
                                      static_cast<__nv_bfloat16*>(p.out.values), p.n};
  }
  plan = FewTokensPlan(whole, gated, num_sms);
  params.quantize = {whole.unquantized_lhs, whole.m, whole.k};
  params.gated = gated, params.k_blocks = CeilDiv(whole.k, kBlock);
  return cudaSuccess;
}

cudaError_t PrepareSwiglu(const Problem& gate, const Problem& up, const Problem& down, int matrices,
                          int num_sms, Launch& first, Launch& second) {
  RETURN_IF_FAILED(Prepare({gate, up}, /*gated=*/true, matrices, num_sms, first));
  RETURN_IF_FAILED(Prepare({down}, /*gated=*/false, matrices, num_sms, second));
  first.params.has_dependent = second.params.x_is_pending = true;
  return cudaSuccess;
}

// Walks kTileConfigs from kTile to kLastTile, and launches the kernel for the plan's tile.
template <int kLastTile, int kTile = kDenseTiles, typename Scheduler>
cudaError_t Run(const Launch& launch, const Scheduler& scheduler, cudaStream_t stream) {
  if constexpr (kTile < kLastTile) {
    if (launch.plan.tile != kTile) return Run<kLastTile, kTile + 1>(launch, scheduler, stream);
  }
  using C = FewTokensConfig<kTile>;
  return LaunchClusters<C>(FewTokensKernel<C, Scheduler>, {launch.params, scheduler}, launch.plan,
                           launch.params.x_is_pending, stream);
}

cudaError_t RunOneMatrix(const Launch& launch, cudaStream_t stream) {
  const OneMatrixScheduler scheduler(launch.plan, launch.whole);
  return Run<kTileConfigs.size() - 1>(launch, scheduler, stream);
}

cudaError_t RunChoices(const Launch& launch, const Routing& routing, cudaStream_t stream) {
  constexpr int kLastTile = FindTileConfig(2 * kWgmmaM, kMaxQuantizedRows, true, kDenseTiles);
  return Run<kLastTile>(launch, ChoiceScheduler(launch.plan, launch.whole, routing), stream);
}

}  // namespace

cudaError_t LaunchFewTokens(const std::vector<Problem>& products, int num_sms,
                            cudaStream_t stream) {
  Launch launch;
  RETURN_IF_FAILED(Prepare(products, /*gated=*/false, /*matrices=*/1, num_sms, launch));
  return RunOneMatrix(launch, stream);
}

cudaError_t LaunchFewTokensSwiglu(const Problem& gate, const Problem& up, const Problem& down,
                                  int num_sms, cudaStream_t stream) {
  Launch first, second;
  RETURN_IF_FAILED(PrepareSwiglu(gate, up, down, /*matrices=*/1, num_sms, first, second));
  RETURN_IF_FAILED(RunOneMatrix(first, stream));
  return RunOneMatrix(second, stream);
}

cudaError_t LaunchFewChoicesSwiglu(const Problem& gate, const Problem& up, const Problem& down,
                                   const Routing& routing, int num_sms, cudaStream_t stream) {
  Launch first, second;
  RETURN_IF_FAILED(PrepareSwiglu(gate, up, down, routing.count, num_sms, first, second));
  RETURN_IF_FAILED(RunChoices(first, routing, stream));
  return RunChoices(second, {routing.experts, routing.count, /*choices_per_row=*/1}, stream);
}

}  // namespace jaxbf16::gemm
