// The handler of both ragged products, for E examples of `rows` rows and sizes[E, G].
//
// By rows:  out[1, E * rows, N] = a[1, E * rows, K] @ b[G, N, K].mT, each row with its group's b.
// By depth: out[G, M, N] = a[1, M, T] @ b[1, N, T].mT, each over its group's blocks of T, which are
//           laid out as `ragged_quantize` writes them.
#include "handlers/fp8_gemm.h"
#include "handlers/gemm_buffers.h"
#include "handlers/group_sizes.h"
#include "handlers/handlers.h"
#include "kernels/sm90_gemm/launch.h"

namespace jaxbf16 {
namespace {

ffi::Error RaggedGemm(cudaStream_t stream, int32_t device, ffi::AnyBuffer a,
                      ffi::AnyBuffer a_scales, ffi::AnyBuffer b, ffi::AnyBuffer b_scales,
                      ffi::AnyBuffer sizes, ffi::Result<ffi::AnyBuffer> out,
                      ffi::Result<ffi::AnyBuffer> table, Blocking a_blocking, Blocking b_blocking,
                      bool by_depth, int64_t rows) {
  RETURN_IF_ERROR(CheckHopper("ragged_dot", device));
  RETURN_IF_ERROR(CheckRank("ragged_dot: a", a, 3));
  RETURN_IF_ERROR(CheckRank("ragged_dot: b", b, 3));
  gemm::Problem p{};
  RETURN_IF_ERROR(TakeGroups("ragged_dot", sizes, rows, *table, p.groups));
  const int64_t examples = p.groups.examples, groups = p.groups.groups;
  const int64_t m = by_depth ? a.dimensions()[1] : examples * rows, n = b.dimensions()[1];
  const int64_t k =
      by_depth ? MostPieces(examples, groups, rows, kBlock) * kBlock : a.dimensions()[2];
  RETURN_IF_ERROR(CheckOperand("ragged_dot: a", a, a_scales, a_blocking, 1, m, k));
  RETURN_IF_ERROR(
      CheckOperand("ragged_dot: b", b, b_scales, b_blocking, by_depth ? 1 : groups, n, k));
  RETURN_IF_ERROR(CheckBuffer("ragged_dot: the result", *out, {ffi::BF16, ffi::F16, ffi::F32},
                              {by_depth ? groups : 1, m, n}));
  if (!by_depth && b_blocking != Blocking::kTile) {
    return Invalid("ragged_dot: the weight must be in 128x128 blocks");
  }
  const int64_t down =
      by_depth ? groups * CeilDiv(m, gemm::kSlab) : MostPieces(examples, groups, rows, gemm::kSlab);
  if (std::min({m, n, k}) < 1 || k % 16 != 0 || n % 8 != 0 ||
      std::max({m, n, k, down * CeilDiv(n, gemm::kSlab)}) > kLongestAxis) {
    return Invalid("ragged_dot: M, N, K and the number of tiles must be from 1 to ", kLongestAxis,
                   ", N a multiple of 8 and K of 16, got ", m, ", ", n, " and ", k);
  }

  p.batch = groups, p.m = m, p.n = n, p.k = k;
  p.ragged = by_depth ? gemm::Ragged::kDepth : gemm::Ragged::kRows;
  p.a = OperandOf(a, a_scales, a_blocking), p.b = OperandOf(b, b_scales, b_blocking);
  p.out.values = out->untyped_data(), p.out.type = TypeOf(out->element_type());
  int multiprocessors;
  RETURN_IF_ERROR(CountMultiprocessors("ragged_dot", device, multiprocessors));
  const gemm::Plan plan = gemm::Choose(p, multiprocessors);
  const int piece = by_depth ? kBlock : gemm::kShapes[plan.shape].rows;
  RETURN_IF_ERROR(CheckCuda("ragged_dot",
                            Tabulate(p.groups, sizes.typed_data<int32_t>(), rows, piece, stream)));
  return CheckCuda("ragged_dot", gemm::Launch(p, plan, stream));
}

}  // namespace

DEFINE_HANDLER(Jaxbf16RaggedGemm, RaggedGemm,
               BindStreamAndDevice()
                   .Arg<ffi::AnyBuffer>()  // a
                   .Arg<ffi::AnyBuffer>()  // a_scales
                   .Arg<ffi::AnyBuffer>()  // b
                   .Arg<ffi::AnyBuffer>()  // b_scales
                   .Arg<ffi::AnyBuffer>()  // sizes
                   .Ret<ffi::AnyBuffer>()  // out
                   .Ret<ffi::AnyBuffer>()  // table
                   .Attr<Blocking>("a_blocking")
                   .Attr<Blocking>("b_blocking")
                   .Attr<bool>("by_depth")
                   .Attr<int64_t>("rows"));

}  // namespace jaxbf16
