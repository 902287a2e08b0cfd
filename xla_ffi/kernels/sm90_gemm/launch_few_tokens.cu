// The launches of the GEMM for a few tokens.
#include "kernels/sm90_gemm/few_tokens_kernel.cuh"
#include "kernels/sm90_gemm/launch.cuh"

namespace jaxbf16::gemm {
namespace {

// Memory delivers about this much between one launch's last load and the next one's first.
constexpr int64_t kBytesBetweenLaunches = 6 << 20;

struct Launch {
  Plan plan;
  FewTokensParams params;
};

cudaError_t Prepare(const std::vector<Problem>& products, bool gated, int num_sms, Launch& launch) {
  Problem whole = products[0];
  whole.n = 0;
  FewTokensParams& params = launch.params = {};
  for (const Problem& p : products) {
    whole.n += CeilDiv(p.n, kWgmmaM) * kWgmmaM;
    RETURN_IF_FAILED(MakeOperandMaps(params.maps[params.count], p.rhs, p, p.n, kWgmmaM));
    params.weights[params.count++] = {static_cast<const uint8_t*>(p.rhs.values), p.rhs.scales,
                                      static_cast<__nv_bfloat16*>(p.out.values), p.n};
  }
  launch.plan = FewTokensPlan(whole, gated, num_sms);
  params.scheduler = {launch.plan, whole};
  params.quantize = {whole.unquantized_lhs, whole.m, whole.k};
  params.gated = gated, params.k_blocks = CeilDiv(whole.k, kBlock);
  return cudaSuccess;
}

template <int kTile = kDenseTiles>
cudaError_t Run(const Launch& launch, cudaStream_t stream) {
  if constexpr (kTile + 1 < kTileConfigs.size()) {
    if (launch.plan.tile != kTile) return Run<kTile + 1>(launch, stream);
  }
  using C = FewTokensConfig<kTile>;
  return LaunchClusters<C>(FewTokensKernel<C>, launch.params, launch.plan,
                           launch.params.x_is_pending, stream);
}

NextWeight FirstBytesOf(const Problem& p, const Plan& plan) {
  const int64_t split_bytes = std::min<int64_t>(KBlocksPerSplit(p.k, plan) * kBlock, p.k);
  const int64_t share = kBytesBetweenLaunches / p.n / plan.splits / kBlock * kBlock;
  // The last split may end in a partial block.
  const int64_t bytes = std::min({share, split_bytes, p.k - (plan.splits - 1) * split_bytes});
  return {.values = static_cast<const uint8_t*>(p.rhs.values),
          .rows = bytes ? uint32_t(p.n) : 0,
          .k = uint32_t(p.k),
          .splits = uint32_t(plan.splits),
          .split_bytes = uint32_t(split_bytes),
          .bytes = uint32_t(bytes)};
}

}  // namespace

cudaError_t LaunchFewTokens(const std::vector<Problem>& products, int num_sms,
                            cudaStream_t stream) {
  Launch launch;
  RETURN_IF_FAILED(Prepare(products, /*gated=*/false, num_sms, launch));
  return Run(launch, stream);
}

cudaError_t LaunchFewTokensSwiglu(const Problem& gate, const Problem& up, const Problem& down,
                                  int num_sms, cudaStream_t stream) {
  Launch first, second;
  RETURN_IF_FAILED(Prepare({gate, up}, /*gated=*/true, num_sms, first));
  RETURN_IF_FAILED(Prepare({down}, /*gated=*/false, num_sms, second));
  first.params.next = FirstBytesOf(down, second.plan);
  second.params.x_is_pending = true;
  RETURN_IF_FAILED(Run(first, stream));
  return Run(second, stream);
}

}  // namespace jaxbf16::gemm
