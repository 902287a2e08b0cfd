// The handlers that run a whole layer for a few tokens: products that share x, and a SwiGLU.
//
// x and the results are bf16 [1, M, _]. Each weight is [1, N, K], in 128x128 blocks of e4m3.
#include "handlers/gemm_checks.h"
#include "handlers/handlers.h"
#include "kernels/sm90_gemm/launch.h"

namespace jaxbf16 {
namespace {

using Buffer = ffi::AnyBuffer;
using Result = ffi::Result<ffi::AnyBuffer>;

ffi::Error MakeProblem(std::string_view op, Buffer x, Buffer w, Buffer w_scales, Buffer out,
                       bool power_of_two, bool batch_invariant, gemm::Problem& p) {
  const std::string of_x = Concat(op, ": x"), of_w = Concat(op, ": w");
  RETURN_IF_ERROR(CheckRank(of_x, x, 3));
  RETURN_IF_ERROR(CheckRank(of_w, w, 3));
  const int64_t m = x.dimensions()[1], n = w.dimensions()[1], k = x.dimensions()[2];
  if (std::min({m, n, k}) < 1 || m > gemm::kMaxFewTokens || k % 16 ||
      std::max(n, k) > kLongestFusedAxis / 2) {
    return Invalid(op, ": M must be from 1 to ", gemm::kMaxFewTokens, ", N and K from 1 to ",
                   kLongestFusedAxis / 2, ", and K a multiple of 16, got ", m, ", ", n, " and ", k);
  }
  RETURN_IF_ERROR(CheckBuffer(of_x, x, {ffi::BF16}, {1, m, k}));
  RETURN_IF_ERROR(CheckBuffer(of_w, w, {ffi::F8E4M3FN}, {1, n, k}));
  RETURN_IF_ERROR(CheckOperand(of_w, w, w_scales, Blocking::kTile, 1, n, k));
  RETURN_IF_ERROR(CheckBuffer(Concat(op, ": the result"), out, {ffi::BF16}, {1, m, n}));
  p = {.batch = 1,
       .m = int32_t(m),
       .n = int32_t(n),
       .k = int32_t(k),
       .lhs = {.type = DType::kE4M3, .blocking = Blocking::kRow},
       .rhs = OperandOf(w, w_scales, Blocking::kTile),
       .out = {.values = out.untyped_data(), .type = DType::kBf16},
       .unquantized_lhs = {x.untyped_data(), DType::kBf16, power_of_two},
       .batch_invariant = batch_invariant};
  return ffi::Error::Success();
}

// `weights` holds the values and scales of each.
ffi::Error Matmuls(cudaStream_t stream, int32_t device, Buffer x, ffi::RemainingArgs weights,
                   ffi::RemainingRets results, bool power_of_two, bool batch_invariant) {
  constexpr std::string_view kOp = "matmul";
  int num_sms;
  RETURN_IF_ERROR(CheckDevice(kOp, device, num_sms));
  if (results.empty() || results.size() > gemm::kMaxTerms || weights.size() != 2 * results.size()) {
    return Invalid(kOp, ": needs 1 to ", gemm::kMaxTerms,
                   " results, and two operands for each, got ", results.size(), " and ",
                   weights.size());
  }
  std::vector<gemm::Problem> products(results.size());
  for (size_t i = 0; i < products.size(); ++i) {
    RETURN_IF_ERROR(MakeProblem(kOp, x, *weights.get<Buffer>(2 * i),
                                *weights.get<Buffer>(2 * i + 1), **results.get<Buffer>(i),
                                power_of_two, batch_invariant, products[i]));
  }
  return CheckCuda(kOp, gemm::LaunchFewTokens(products, num_sms, stream));
}

// `hidden` is workspace for silu(gate) * up.
ffi::Error Swiglu(cudaStream_t stream, int32_t device, Buffer x, Buffer w_gate, Buffer gate_scales,
                  Buffer w_up, Buffer up_scales, Buffer w_down, Buffer down_scales, Result out,
                  Result hidden, bool power_of_two, bool batch_invariant) {
  constexpr std::string_view kOp = "swiglu";
  int num_sms;
  RETURN_IF_ERROR(CheckDevice(kOp, device, num_sms));
  const auto make = [&](Buffer from, Buffer w, Buffer scales, Buffer to, gemm::Problem& p) {
    return MakeProblem(kOp, from, w, scales, to, power_of_two, batch_invariant, p);
  };
  gemm::Problem gate, up, down;
  RETURN_IF_ERROR(make(x, w_gate, gate_scales, *hidden, gate));
  RETURN_IF_ERROR(make(x, w_up, up_scales, *hidden, up));
  RETURN_IF_ERROR(make(*hidden, w_down, down_scales, *out, down));
  return CheckCuda(kOp, gemm::LaunchFewTokensSwiglu(gate, up, down, num_sms, stream));
}

}  // namespace

DEFINE_HANDLER(Jaxbf16FewTokensMatmuls, Matmuls,
               BindStreamAndDevice()
                   .Arg<Buffer>()    // x
                   .RemainingArgs()  // weights
                   .RemainingRets()  // results
                   .Attr<bool>("power_of_two")
                   .Attr<bool>("batch_invariant"));

DEFINE_HANDLER(Jaxbf16FewTokensSwiglu, Swiglu,
               BindStreamAndDevice()
                   .Arg<Buffer>()  // x
                   .Arg<Buffer>()  // w_gate
                   .Arg<Buffer>()  // gate_scales
                   .Arg<Buffer>()  // w_up
                   .Arg<Buffer>()  // up_scales
                   .Arg<Buffer>()  // w_down
                   .Arg<Buffer>()  // down_scales
                   .Ret<Buffer>()  // out
                   .Ret<Buffer>()  // hidden
                   .Attr<bool>("power_of_two")
                   .Attr<bool>("batch_invariant"));

}  // namespace jaxbf16
