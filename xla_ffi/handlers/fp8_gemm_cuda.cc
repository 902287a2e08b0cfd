// The handlers of `fp8_gemm` on the "cuda" back end, whose kernel is in gemm/.
#include "handlers/fp8_gemm.h"
#include "handlers/gemm_buffers.h"
#include "handlers/handlers.h"
#include "kernels/quantize/quantize.h"
#include "kernels/sm90_gemm/launch.h"

namespace jaxbf16 {
namespace {

// Fills in all but a and the addends.
ffi::Error Describe(int device, ffi::AnyBuffer a, ffi::AnyBuffer b, ffi::AnyBuffer b_scales,
                    Blocking b_blocking, ffi::AnyBuffer out, gemm::Problem& problem) {
  GemmSizes sizes;
  RETURN_IF_ERROR(CheckProduct(device, a, b, b_scales, b_blocking, out, sizes));
  const auto [batch, m, n, k] = sizes;
  const int64_t most_tiles = batch * CeilDiv(m, gemm::kSlab) * CeilDiv(n, gemm::kSlab);
  if (std::min({batch, m, n, k}) < 1 || k % 16 != 0 ||
      std::max({m, n, k, most_tiles}) > kLongestAxis) {
    return Invalid("fp8_gemm: M, N, K and the number of tiles must be from 1 to ", kLongestAxis,
                   ", and K a multiple of 16, got ", m, ", ", n, " and ", k, " in a batch of ",
                   batch);
  }
  problem.batch = batch, problem.m = m, problem.n = n, problem.k = k;
  problem.b = OperandOf(b, b_scales, b_blocking);
  problem.out.values = out.untyped_data(), problem.out.type = TypeOf(out.element_type());
  return ffi::Error::Success();
}

ffi::Error Run(const gemm::Problem& problem, int64_t sm_count, int device, cudaStream_t stream) {
  int multiprocessors;
  RETURN_IF_ERROR(CountMultiprocessors("fp8_gemm", device, multiprocessors));
  if (sm_count > 0) multiprocessors = std::min<int64_t>(multiprocessors, sm_count);
  return CheckCuda("fp8_gemm",
                   gemm::Launch(problem, gemm::Choose(problem, multiprocessors), stream));
}

ffi::Error Fp8Gemm(cudaStream_t stream, int32_t device, ffi::AnyBuffer a, ffi::AnyBuffer a_scales,
                   ffi::AnyBuffer b, ffi::AnyBuffer b_scales, ffi::RemainingArgs addends,
                   ffi::Result<ffi::AnyBuffer> out, Blocking a_blocking, Blocking b_blocking,
                   bool has_bias, bool accumulates, bool gelu, int64_t sm_count) {
  gemm::Problem p{};
  RETURN_IF_ERROR(Describe(device, a, b, b_scales, b_blocking, *out, p));
  RETURN_IF_ERROR(CheckOperand("fp8_gemm: a", a, a_scales, a_blocking, p.batch, p.m, p.k));
  Addends found;
  RETURN_IF_ERROR(
      TakeAddends(addends, has_bias, {ffi::BF16, ffi::F16, ffi::F32}, accumulates, *out, found));
  p.a = OperandOf(a, a_scales, a_blocking);
  p.out.bias = found.bias, p.out.bias_type = TypeOf(found.bias_type);
  p.out.addend = found.accumulator, p.out.gelu = gelu;
  return Run(p, sm_count, device, stream);
}

// out = quantize(x) @ b.mT, for b in tiles. `a` and `a_scales` are room for x in 1x128 blocks.
//
// Every block needs all of x, so the kernel quantizes only a few rows for itself. More are
// quantized once, by a kernel that runs while the blocks load their first weights.
ffi::Error Fp8GemmQuantizing(cudaStream_t stream, int32_t device, ffi::AnyBuffer x,
                             ffi::AnyBuffer b, ffi::AnyBuffer b_scales,
                             ffi::Result<ffi::AnyBuffer> out, ffi::Result<ffi::AnyBuffer> a,
                             ffi::Result<ffi::AnyBuffer> a_scales, bool power_of_two) {
  gemm::Problem p{};
  RETURN_IF_ERROR(Describe(device, x, b, b_scales, Blocking::kTile, *out, p));
  RETURN_IF_ERROR(CheckBuffer("fp8_gemm: x", x, {ffi::BF16, ffi::F16, ffi::F32}, ShapeOf(x)));
  RETURN_IF_ERROR(CheckOperand("fp8_gemm: a", *a, *a_scales, Blocking::kRow, p.batch, p.m, p.k));
  p.a = OperandOf(*a, *a_scales, Blocking::kRow);
  if (p.m <= gemm::kMostQuantizedRows) {
    p.wide_a = {x.untyped_data(), TypeOf(x.element_type()), power_of_two};
  } else {
    quantize::Problem rows = quantize::ProblemFor(x, power_of_two);
    rows.row_major = {Blocking::kRow, static_cast<uint8_t*>(a->untyped_data()),
                      a_scales->typed_data<float>()};
    rows.starts_next = true;
    const bool e5m2 = a->element_type() == ffi::F8E5M2;
    RETURN_IF_ERROR(quantize::Launch(rows, p.batch, x.element_type(), e5m2, stream));
    p.a_is_late = true;
  }
  return Run(p, /*sm_count=*/0, device, stream);
}

}  // namespace

DEFINE_HANDLER(Jaxbf16Fp8GemmCuda, Fp8Gemm,
               BindStreamAndDevice()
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
                   .Attr<int64_t>("sm_count"));

DEFINE_HANDLER(Jaxbf16Fp8GemmQuantizing, Fp8GemmQuantizing,
               BindStreamAndDevice()
                   .Arg<ffi::AnyBuffer>()  // x
                   .Arg<ffi::AnyBuffer>()  // b
                   .Arg<ffi::AnyBuffer>()  // b_scales
                   .Ret<ffi::AnyBuffer>()  // out
                   .Ret<ffi::AnyBuffer>()  // a
                   .Ret<ffi::AnyBuffer>()  // a_scales
                   .Attr<bool>("power_of_two"));

}  // namespace jaxbf16
