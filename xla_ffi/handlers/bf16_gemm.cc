// The handler of `bf16_gemm`: out[G, M, N] = a[G, M, K] @ b[G, N, K].mT, through cuBLASLt.
//
// Either operand can come with its last two axes swapped, as the products of a gradient need.
#include <limits>

#include "cublaslt/matmul.h"
#include "handlers/checks.h"
#include "handlers/handlers.h"

namespace jaxbf16 {
namespace {

ffi::Error Bf16Gemm(cudaStream_t stream, int32_t device, ffi::AnyBuffer a, ffi::AnyBuffer b,
                    ffi::Result<ffi::AnyBuffer> out, ffi::Result<ffi::AnyBuffer> scratch,
                    bool a_swapped, bool b_swapped, bool bf16_sums) {
  RETURN_IF_ERROR(CheckHopper("bf16_gemm", device));
  RETURN_IF_ERROR(CheckRank("bf16_gemm: a", a, 3));
  RETURN_IF_ERROR(CheckRank("bf16_gemm: b", b, 3));
  const int64_t batch = a.dimensions()[0], k = a.dimensions()[a_swapped ? 1 : 2];
  const int64_t m = a.dimensions()[a_swapped ? 2 : 1], n = b.dimensions()[b_swapped ? 2 : 1];
  RETURN_IF_ERROR(CheckBuffer("bf16_gemm: a", a, {ffi::BF16}, ShapeOf(a)));
  RETURN_IF_ERROR(CheckBuffer("bf16_gemm: b", b, {ffi::BF16},
                              b_swapped ? Shape{batch, k, n} : Shape{batch, n, k}));
  RETURN_IF_ERROR(CheckBuffer("bf16_gemm: the result", *out, {ffi::BF16, ffi::F32}, {batch, m, n}));
  if (batch * m * n * k == 0 || batch > std::numeric_limits<int32_t>::max()) {
    return Invalid("bf16_gemm: needs from 1 to 2^31 - 1 matrices that are not empty, got shapes ",
                   Listed(a.dimensions()), " and ", Listed(b.dimensions()));
  }

  const cublaslt::Gemm gemm{
      .m = m,
      .n = n,
      .k = k,
      .a = {.values = a.untyped_data(), .type = CUDA_R_16BF, .swapped = a_swapped},
      .b = {.values = b.untyped_data(), .type = CUDA_R_16BF, .swapped = b_swapped},
      .out = out->untyped_data(),
      .out_type = out->element_type() == ffi::BF16 ? CUDA_R_16BF : CUDA_R_32F,
      .batch = static_cast<int32_t>(batch),
      .bf16_reduction = bf16_sums};
  const cublaslt::Workspace workspace{static_cast<std::byte*>(scratch->untyped_data()),
                                      scratch->size_bytes()};
  return cublaslt::Run(gemm, workspace, device, stream);
}

}  // namespace

DEFINE_HANDLER(Jaxbf16Bf16Gemm, Bf16Gemm,
               BindStreamAndDevice()
                   .Arg<ffi::AnyBuffer>()  // a
                   .Arg<ffi::AnyBuffer>()  // b
                   .Ret<ffi::AnyBuffer>()  // out
                   .Ret<ffi::AnyBuffer>()  // scratch
                   .Attr<bool>("a_swapped")
                   .Attr<bool>("b_swapped")
                   .Attr<bool>("bf16_sums"));

}  // namespace jaxbf16
