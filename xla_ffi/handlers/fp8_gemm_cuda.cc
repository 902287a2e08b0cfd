// The handlers of `fp8_gemm` on the "cuda" back end, whose kernel is in kernels/sm90_gemm/.
#include "handlers/gemm_checks.h"
#include "handlers/handlers.h"
#include "handlers/quantize.h"
#include "kernels/sm90_gemm/launch.h"

namespace jaxbf16 {
namespace {

// Checks the sizes, and fills in all of the problem but lhs and the addends.
ffi::Error MakeProblem(int device, ffi::AnyBuffer a, ffi::AnyBuffer b, ffi::AnyBuffer b_scales,
                       Blocking b_blocking, ffi::AnyBuffer out, gemm::Problem& problem) {
  GemmSizes sizes;
  RETURN_IF_ERROR(CheckGemm(device, a, b, b_scales, b_blocking, out, sizes, problem.stack.depth));
  const auto [batch, m, n, k] = sizes;
  const int64_t max_tiles = batch * CeilDiv(m, gemm::kWgmmaM) * CeilDiv(n, gemm::kWgmmaM);
  if (std::min({batch, m, n, k}) < 1 || k % 16 != 0 ||
      std::max({m, n, k, max_tiles}) > kLongestAxis) {
    return Invalid("fp8_gemm: M, N, K and the number of tiles must be from 1 to ", kLongestAxis,
                   ", and K a multiple of 16, got ", m, ", ", n, " and ", k, " in a batch of ",
                   batch);
  }
  problem.batch = batch, problem.m = m, problem.n = n, problem.k = k;
  problem.rhs = OperandOf(b, b_scales, b_blocking);
  problem.out.values = out.untyped_data(), problem.out.type = DTypeOf(out.element_type());
  return ffi::Error::Success();
}

// A positive `sm_count` limits the number of SMs that the GEMM uses.
ffi::Error PlanAndLaunch(const gemm::Problem& problem, int64_t sm_count, int device,
                         cudaStream_t stream) {
  int num_sms;
  RETURN_IF_ERROR(CountSms("fp8_gemm", device, num_sms));
  if (sm_count > 0) num_sms = std::min<int64_t>(num_sms, sm_count);
  return CheckCuda("fp8_gemm",
                   gemm::LaunchDense(problem, gemm::ChoosePlan(problem, num_sms), stream));
}

template <bool kBatchInvariant>
ffi::Error Fp8Gemm(cudaStream_t stream, int32_t device, ffi::AnyBuffer a, ffi::AnyBuffer a_scales,
                   ffi::AnyBuffer b, ffi::AnyBuffer b_scales, ffi::RemainingArgs addends,
                   ffi::Result<ffi::AnyBuffer> out, Blocking a_blocking, Blocking b_blocking,
                   bool has_bias, bool accumulates, bool gelu, int64_t sm_count) {
  gemm::Problem p{.batch_invariant = kBatchInvariant};
  RETURN_IF_ERROR(MakeProblem(device, a, b, b_scales, b_blocking, *out, p));
  RETURN_IF_ERROR(CheckOperand("fp8_gemm: a", a, a_scales, a_blocking, p.batch, p.m, p.k));
  Addends found;
  RETURN_IF_ERROR(
      TakeAddends(addends, has_bias, {ffi::BF16, ffi::F16, ffi::F32}, accumulates, *out, found));
  p.lhs = OperandOf(a, a_scales, a_blocking);
  p.out.bias = found.bias, p.out.bias_type = DTypeOf(found.bias_type);
  p.out.addend = found.accumulator, p.out.gelu = gelu;
  return PlanAndLaunch(p, sm_count, device, stream);
}

// Computes out = quantize(x) @ b.mT, for b in 128x128 blocks. `a` and `a_scales` are workspace for
// x in 1x128 blocks.
//
// Every CTA needs all of x, so the GEMM quantizes it in each CTA only if it has few rows. Otherwise
// the quantize kernel does it once, and the GEMM overlaps that by programmatic dependent launch.
template <bool kBatchInvariant>
ffi::Error Fp8GemmQuantizing(cudaStream_t stream, int32_t device, ffi::AnyBuffer x,
                             ffi::AnyBuffer b, ffi::AnyBuffer b_scales,
                             ffi::Result<ffi::AnyBuffer> out, ffi::Result<ffi::AnyBuffer> a,
                             ffi::Result<ffi::AnyBuffer> a_scales, bool power_of_two) {
  gemm::Problem p{.batch_invariant = kBatchInvariant};
  RETURN_IF_ERROR(MakeProblem(device, x, b, b_scales, Blocking::kTile, *out, p));
  RETURN_IF_ERROR(CheckBuffer("fp8_gemm: x", x, {ffi::BF16, ffi::F16, ffi::F32}, ShapeOf(x)));
  RETURN_IF_ERROR(CheckOperand("fp8_gemm: a", *a, *a_scales, Blocking::kRow, p.batch, p.m, p.k));
  p.lhs = OperandOf(*a, *a_scales, Blocking::kRow);
  p.unquantized_lhs = {x.untyped_data(), DTypeOf(x.element_type()), power_of_two};
  int num_sms;
  RETURN_IF_ERROR(CountSms("fp8_gemm", device, num_sms));
  if (gemm::FitsFewTokensKernel(p) &&
      gemm::PaysToQuantize(gemm::FewTokensPlan(p, /*gated=*/false, num_sms), num_sms)) {
    return CheckCuda("fp8_gemm", gemm::LaunchFewTokens({p}, num_sms, stream));
  }
  if (p.m > gemm::kMaxQuantizedRows) {
    quantize::Problem of_x = QuantizeProblemFor(x, power_of_two);
    of_x.row_major = {Blocking::kRow, static_cast<uint8_t*>(a->untyped_data()),
                      a_scales->typed_data<float>()};
    of_x.launch_dependents = true;
    const bool e5m2 = a->element_type() == ffi::F8E5M2;
    RETURN_IF_ERROR(RunQuantize(of_x, p.batch, x.element_type(), e5m2, stream));
    p.unquantized_lhs = {}, p.lhs_is_pending = true;
  }
  return PlanAndLaunch(p, /*sm_count=*/0, device, stream);
}

// Adds each product to entry `index` of its own stack in float32 total[G * depth, M, N], in place.
ffi::Error Fp8GemmIntoStack(cudaStream_t stream, int32_t device, ffi::AnyBuffer a,
                            ffi::AnyBuffer a_scales, ffi::AnyBuffer b, ffi::AnyBuffer b_scales,
                            ffi::AnyBuffer total, ffi::AnyBuffer index,
                            ffi::Result<ffi::AnyBuffer> out, Blocking a_blocking,
                            Blocking b_blocking, int32_t depth) {
  gemm::Problem p{};
  p.stack = {static_cast<const uint32_t*>(index.untyped_data()), static_cast<uint32_t>(depth)};
  RETURN_IF_ERROR(MakeProblem(device, a, b, b_scales, b_blocking, *out, p));
  RETURN_IF_ERROR(CheckOperand("fp8_gemm: a", a, a_scales, a_blocking, p.batch, p.m, p.k));
  RETURN_IF_ERROR(CheckBuffer("fp8_gemm: index", index, {ffi::U32}, {1}));
  p.lhs = OperandOf(a, a_scales, a_blocking);
  p.out.addend = total.untyped_data();
  if (depth < 1 || gemm::StoreModeFor(p) != gemm::StoreMode::kTmaReduceAdd) {
    return Invalid(
        "fp8_gemm: a stack must be float32, alias the result, and have an N that is a "
        "multiple of 4, got ",
        depth, " entries with N of ", p.n);
  }
  return PlanAndLaunch(p, /*sm_count=*/0, device, stream);
}

auto BindGemm() {
  return BindStreamAndDevice()
      .Arg<ffi::AnyBuffer>()  // a
      .Arg<ffi::AnyBuffer>()  // a_scales
      .Arg<ffi::AnyBuffer>()  // b
      .Arg<ffi::AnyBuffer>()  // b_scales
      .RemainingArgs()        // addends
      .Ret<ffi::AnyBuffer>()  // out
      .Attr<Blocking>("a_blocking")
      .Attr<Blocking>("b_blocking")
      .Attr<bool>("has_bias")
      .Attr<bool>("accumulates")
      .Attr<bool>("gelu")
      .Attr<int64_t>("sm_count");
}

auto BindQuantizing() {
  return BindStreamAndDevice()
      .Arg<ffi::AnyBuffer>()  // x
      .Arg<ffi::AnyBuffer>()  // b
      .Arg<ffi::AnyBuffer>()  // b_scales
      .Ret<ffi::AnyBuffer>()  // out
      .Ret<ffi::AnyBuffer>()  // a
      .Ret<ffi::AnyBuffer>()  // a_scales
      .Attr<bool>("power_of_two");
}

}  // namespace

// Batch invariance has targets of its own rather than an attribute, which programs exported by an
// earlier release would lack.
DEFINE_HANDLER(Jaxbf16Fp8GemmCuda, Fp8Gemm<false>, BindGemm());
DEFINE_HANDLER(Jaxbf16Fp8GemmCudaInvariant, Fp8Gemm<true>, BindGemm());
DEFINE_HANDLER(Jaxbf16Fp8GemmQuantizing, Fp8GemmQuantizing<false>, BindQuantizing());
DEFINE_HANDLER(Jaxbf16Fp8GemmQuantizingInvariant, Fp8GemmQuantizing<true>, BindQuantizing());

DEFINE_HANDLER(Jaxbf16Fp8GemmIntoStack, Fp8GemmIntoStack,
               BindStreamAndDevice()
                   .Arg<ffi::AnyBuffer>()  // a
                   .Arg<ffi::AnyBuffer>()  // a_scales
                   .Arg<ffi::AnyBuffer>()  // b
                   .Arg<ffi::AnyBuffer>()  // b_scales
                   .Arg<ffi::AnyBuffer>()  // total
                   .Arg<ffi::AnyBuffer>()  // index
                   .Ret<ffi::AnyBuffer>()  // out
                   .Attr<Blocking>("a_blocking")
                   .Attr<Blocking>("b_blocking")
                   .Attr<int32_t>("depth"));

}  // namespace jaxbf16
