// The Python module. It hands out the handlers, and reports on the build and on plans.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/vector.h>

// Python's headers must come first, for they define macros that the C library reads.
#include <cublasLt.h>

#include "cublaslt/matmul.h"
#include "handlers/handlers.h"
#include "kernels/sm90_gemm/plan.h"

namespace nb = nanobind;

// These let tests see plans without a GPU. The result is the tile's m, n and column_scales, and
// then the plan's swap_ab, multicast, splits and clusters.
static std::array<int, 7> Described(const jaxbf16::gemm::Plan& plan) {
  const jaxbf16::gemm::TileConfig& tile = jaxbf16::gemm::kTileConfigs[plan.tile];
  return {tile.m,         tile.n,      tile.column_scales, plan.swap_ab,
          plan.multicast, plan.splits, plan.clusters};
}

static std::array<int, 7> GemmPlan(int batch, int m, int n, int k, int a_blocking, int b_blocking,
                                   bool float32, bool batch_invariant, int num_sms) {
  using namespace jaxbf16;
  gemm::Problem problem{.batch = batch, .m = m, .n = n, .k = k, .batch_invariant = batch_invariant};
  problem.lhs.blocking = Blocking{a_blocking}, problem.rhs.blocking = Blocking{b_blocking};
  problem.out.type = float32 ? DType::kF32 : DType::kBf16;
  return Described(gemm::ChoosePlan(problem, num_sms));
}

static std::array<int, 7> FewTokensPlan(int m, int n, int k, bool gated, bool batch_invariant,
                                        int num_sms) {
  using namespace jaxbf16;
  gemm::Problem problem{.batch = 1, .m = m, .n = n, .k = k, .batch_invariant = batch_invariant};
  problem.lhs.blocking = Blocking::kRow, problem.rhs.blocking = Blocking::kTile;
  problem.out.type = DType::kBf16;
  return Described(gemm::FewTokensPlan(problem, gated, num_sms));
}

NB_MODULE(_native, module) {
  module.attr("jaxlib_version") = JAXLIB_VERSION;
  module.def("cublaslt_version", [] { return cublasLtGetVersion(); });
  module.def("cached_plans", jaxbf16::cublaslt::CachedPlans);
  module.def("gemm_plan", GemmPlan);
  module.def("few_tokens_plan", FewTokensPlan);
  module.def("handlers", [] {
    const auto capsule = [](XLA_FFI_Handler* handler) {
      return nb::capsule(reinterpret_cast<void*>(handler));
    };
    nb::dict handlers;
    handlers["jaxbf16_bf16_gemm"] = capsule(Jaxbf16Bf16Gemm);
    handlers["jaxbf16_few_tokens_matmuls"] = capsule(Jaxbf16FewTokensMatmuls);
    handlers["jaxbf16_few_tokens_swiglu"] = capsule(Jaxbf16FewTokensSwiglu);
    handlers["jaxbf16_fp8_gemm"] = capsule(Jaxbf16Fp8GemmCublaslt);
    handlers["jaxbf16_fp8_gemm_cuda"] = capsule(Jaxbf16Fp8GemmCuda);
    handlers["jaxbf16_fp8_gemm_cuda_invariant"] = capsule(Jaxbf16Fp8GemmCudaInvariant);
    handlers["jaxbf16_fp8_gemm_quantizing"] = capsule(Jaxbf16Fp8GemmQuantizing);
    handlers["jaxbf16_fp8_gemm_quantizing_invariant"] = capsule(Jaxbf16Fp8GemmQuantizingInvariant);
    handlers["jaxbf16_fp8_gemm_into_stack"] = capsule(Jaxbf16Fp8GemmIntoStack);
    handlers["jaxbf16_measure"] = capsule(Jaxbf16Measure);
    handlers["jaxbf16_moe_combine"] = capsule(Jaxbf16MoeCombine);
    handlers["jaxbf16_moe_few_tokens"] = capsule(Jaxbf16MoeFewTokens);
    handlers["jaxbf16_moe_few_tokens_invariant"] = capsule(Jaxbf16MoeFewTokensInvariant);
    handlers["jaxbf16_moe_gradient_gemm"] = capsule(Jaxbf16MoeGradientGemm);
    handlers["jaxbf16_moe_requantize"] = capsule(Jaxbf16MoeRequantize);
    handlers["jaxbf16_moe_sort"] = capsule(Jaxbf16MoeSort);
    handlers["jaxbf16_moe_summed_gemm"] = capsule(Jaxbf16MoeSummedGemm);
    handlers["jaxbf16_moe_swiglu_gemm"] = capsule(Jaxbf16MoeSwigluGemm);
    handlers["jaxbf16_moe_wgrad_gemm"] = capsule(Jaxbf16MoeWgradGemm);
    handlers["jaxbf16_quantize"] = capsule(Jaxbf16Quantize);
    handlers["jaxbf16_quantize_softmax"] = capsule(Jaxbf16QuantizeSoftmax);
    handlers["jaxbf16_quantize_swiglu"] = capsule(Jaxbf16QuantizeSwiglu);
    handlers["jaxbf16_ragged_gemm"] = capsule(Jaxbf16GroupedGemm);
    handlers["jaxbf16_ragged_quantize"] = capsule(Jaxbf16GroupedQuantize);
    handlers["jaxbf16_softmax_gemm"] = capsule(Jaxbf16SoftmaxGemm);
    handlers["jaxbf16_split"] = capsule(Jaxbf16Split);
    handlers["jaxbf16_summed_gemm"] = capsule(Jaxbf16SummedGemm);
    handlers["jaxbf16_swiglu_gemm"] = capsule(Jaxbf16SwigluGemm);
    handlers["jaxbf16_swiglu_gradient_gemm"] = capsule(Jaxbf16SwigluGradientGemm);
    return handlers;
  });
}
