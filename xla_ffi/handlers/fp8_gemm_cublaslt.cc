// The handler of `fp8_gemm` on the "cublaslt" back end.
//
// The Python side first recasts any problem that cuBLASLt would refuse as one that it accepts.
#include <memory>

#include "cublaslt/matmul.h"
#include "cublaslt/pad_rows.h"
#include "handlers/gemm_checks.h"
#include "handlers/handlers.h"

namespace jaxbf16 {
namespace {

constexpr int kScalesPerVector = 4;  // cuBLASLt reads scales 16 bytes at a time.
constexpr size_t kWorkspaceAlignment = 256;

cudaDataType CudaType(ffi::DataType type) {
  switch (type) {
    case ffi::F8E4M3FN:
      return CUDA_R_8F_E4M3;
    case ffi::F8E5M2:
      return CUDA_R_8F_E5M2;
    case ffi::BF16:
      return CUDA_R_16BF;
    case ffi::F16:
      return CUDA_R_16F;
    default:
      return CUDA_R_32F;
  }
}

// Takes `size` aligned bytes from the front of the workspace.
ffi::Error TakeWorkspace(cublaslt::Workspace& workspace, size_t size, void*& taken) {
  taken = workspace.data;
  if (!std::align(kWorkspaceAlignment, size, taken, workspace.size)) {
    return Invalid("fp8_gemm: needs ", size, " bytes of workspace, got ", workspace.size);
  }
  workspace = {static_cast<std::byte*>(taken) + size, workspace.size - size};
  return ffi::Error::Success();
}

// One operand of every GEMM in the batch.
struct BatchedOperand {
  cublaslt::Operand first;
  int64_t value_stride, scale_stride;

  cublaslt::Operand operator[](int64_t i) const {
    return {static_cast<const std::byte*>(first.values) + i * value_stride, first.type,
            first.scales + i * scale_stride, first.scale_mode};
  }
};

// cuBLASLt assumes that each row of 128x128 scales is a whole number of vectors, and is silently
// wrong otherwise. Padding them here, in the workspace, keeps that out of the compiled program.
ffi::Error PrepareOperand(ffi::AnyBuffer values, ffi::AnyBuffer scales, Blocking blocking,
                          cublaslt::Workspace& workspace, cudaStream_t stream,
                          BatchedOperand& operand) {
  const bool in_128x128 = blocking == Blocking::kTile;
  const int64_t batch = scales.dimensions()[0], rows = scales.dimensions()[1];
  const int64_t width = scales.dimensions()[2];
  const int64_t stride = in_128x128 ? CeilDiv(width, kScalesPerVector) * kScalesPerVector : width;
  operand = {{values.untyped_data(), CudaType(values.element_type()), scales.typed_data<float>(),
              in_128x128 ? CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F
                         : CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F},
             values.dimensions()[1] * values.dimensions()[2],
             rows * stride};
  if (stride == width) return ffi::Error::Success();

  const int64_t size = batch * operand.scale_stride;
  void* padded;
  RETURN_IF_ERROR(TakeWorkspace(workspace, size * sizeof(float), padded));
  operand.first.scales = static_cast<float*>(padded);
  return CheckCuda("fp8_gemm",
                   cublaslt::PadRows(scales.typed_data<float>(), static_cast<float*>(padded), size,
                                     width, stride, stream));
}

ffi::Error Fp8Gemm(cudaStream_t stream, int32_t device, ffi::AnyBuffer a, ffi::AnyBuffer a_scales,
                   ffi::AnyBuffer b, ffi::AnyBuffer b_scales, ffi::RemainingArgs addends,
                   ffi::Result<ffi::AnyBuffer> out, ffi::Result<ffi::AnyBuffer> scratch,
                   Blocking a_blocking, Blocking b_blocking, bool has_bias, bool accumulates,
                   bool gelu, int64_t sm_count) {
  GemmSizes sizes;
  RETURN_IF_ERROR(CheckGemm(device, a, b, b_scales, b_blocking, *out, sizes));
  const auto [batch, m, n, k] = sizes;
  RETURN_IF_ERROR(CheckOperand("fp8_gemm: a", a, a_scales, a_blocking, batch, m, k));
  const ffi::DataType out_type = out->element_type();
  const ffi::DataType bias_type = out_type == ffi::F16 ? ffi::F16 : ffi::BF16;
  Addends found;
  RETURN_IF_ERROR(TakeAddends(addends, has_bias, {bias_type}, accumulates, *out, found));
  const auto* addend = static_cast<const std::byte*>(found.accumulator);
  if (batch * m * n * k == 0 || m % 4 != 0 || n % 8 != 0 || k % 16 != 0) {
    return Invalid("fp8_gemm: M, N and K must be positive multiples of 4, 8 and 16, got ", m, ", ",
                   n, " and ", k, " in a batch of ", batch);
  }

  cublaslt::Workspace workspace{static_cast<std::byte*>(scratch->untyped_data()),
                                scratch->size_bytes()};
  BatchedOperand lhs, rhs;
  RETURN_IF_ERROR(PrepareOperand(a, a_scales, a_blocking, workspace, stream, lhs));
  RETURN_IF_ERROR(PrepareOperand(b, b_scales, b_blocking, workspace, stream, rhs));
  void* aligned;  // Taking nothing aligns the rest, which is cuBLASLt's.
  RETURN_IF_ERROR(TakeWorkspace(workspace, 0, aligned));

  int num_sms;
  RETURN_IF_ERROR(CountSms("fp8_gemm", device, num_sms));
  const int32_t sm_target = std::clamp<int64_t>(sm_count, 0, num_sms);

  // cuBLASLt has no batched form of the blockwise GEMM.
  for (int64_t i = 0; i < batch; ++i) {
    const int64_t offset = i * m * n * ffi::ByteWidth(out_type);
    const cublaslt::Gemm gemm{.m = m,
                              .n = n,
                              .k = k,
                              .a = lhs[i],
                              .b = rhs[i],
                              .out = static_cast<std::byte*>(out->untyped_data()) + offset,
                              .out_type = CudaType(out_type),
                              .addend = addend ? addend + offset : nullptr,
                              .bias = found.bias,
                              .bias_type = CudaType(bias_type),
                              .gelu = gelu,
                              .sm_count = sm_target};
    RETURN_IF_ERROR(cublaslt::Run(gemm, workspace, device, stream));
  }
  return ffi::Error::Success();
}

}  // namespace

DEFINE_HANDLER(Jaxbf16Fp8GemmCublaslt, Fp8Gemm,
               BindStreamAndDevice()
                   .Arg<ffi::AnyBuffer>()  // a
                   .Arg<ffi::AnyBuffer>()  // a_scales
                   .Arg<ffi::AnyBuffer>()  // b
                   .Arg<ffi::AnyBuffer>()  // b_scales
                   .RemainingArgs()        // addends
                   .Ret<ffi::AnyBuffer>()  // out
                   .Ret<ffi::AnyBuffer>()  // scratch
                   .Attr<Blocking>("a_blocking")
                   .Attr<Blocking>("b_blocking")
                   .Attr<bool>("has_bias")
                   .Attr<bool>("accumulates")
                   .Attr<bool>("gelu")
                   .Attr<int64_t>("sm_count"));

}  // namespace jaxbf16
