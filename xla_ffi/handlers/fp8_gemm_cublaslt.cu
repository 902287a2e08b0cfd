// The handler of `fp8_gemm` on the "cublaslt" back end.
//
// jaxbf16/_ops/cublaslt.py recasts as such a call whatever cuBLASLt would refuse.
#include <memory>

#include "cublaslt/matmul.h"
#include "handlers/fp8_gemm.h"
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
ffi::Error Take(cublaslt::Workspace& workspace, size_t size, void*& taken) {
  taken = workspace.data;
  if (!std::align(kWorkspaceAlignment, size, taken, workspace.size)) {
    return Invalid("fp8_gemm: needs ", size, " bytes of workspace, got ", workspace.size);
  }
  workspace = {static_cast<std::byte*>(taken) + size, workspace.size - size};
  return ffi::Error::Success();
}

__global__ void PadRows(const float* in, float* out, int64_t size, int64_t width, int64_t stride) {
  const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < size) out[i] = i % stride < width ? in[i / stride * width + i % stride] : 0.0f;
}

// One operand of every product in the batch.
struct Batched {
  cublaslt::Operand first;
  int64_t value_stride, scale_stride;

  cublaslt::Operand operator[](int64_t i) const {
    return {static_cast<const std::byte*>(first.values) + i * value_stride, first.type,
            first.scales + i * scale_stride, first.scale_mode};
  }
};

// cuBLASLt takes each row of 128x128 scales to be whole vectors, and is silently wrong otherwise.
// Padding them here keeps that out of the compiled program.
ffi::Error Prepare(ffi::AnyBuffer values, ffi::AnyBuffer scales, Blocking blocking,
                   cublaslt::Workspace& workspace, cudaStream_t stream, Batched& operand) {
  const bool tiled = blocking == Blocking::kTile;
  const int64_t batch = scales.dimensions()[0], rows = scales.dimensions()[1];
  const int64_t width = scales.dimensions()[2];
  const int64_t stride = tiled ? CeilDiv(width, kScalesPerVector) * kScalesPerVector : width;
  operand = {{values.untyped_data(), CudaType(values.element_type()), scales.typed_data<float>(),
              tiled ? CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F
                    : CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F},
             values.dimensions()[1] * values.dimensions()[2],
             rows * stride};
  if (stride == width) return ffi::Error::Success();

  constexpr int kThreads = 256;
  const int64_t size = batch * operand.scale_stride;
  void* padded;
  RETURN_IF_ERROR(Take(workspace, size * sizeof(float), padded));
  PadRows<<<CeilDiv(size, kThreads), kThreads, 0, stream>>>(
      operand.first.scales, static_cast<float*>(padded), size, width, stride);
  operand.first.scales = static_cast<float*>(padded);
  return CheckCuda("fp8_gemm", cudaGetLastError());
}

ffi::Error Fp8Gemm(cudaStream_t stream, int32_t device, ffi::AnyBuffer a, ffi::AnyBuffer a_scales,
                   ffi::AnyBuffer b, ffi::AnyBuffer b_scales, ffi::RemainingArgs addends,
                   ffi::Result<ffi::AnyBuffer> out, ffi::Result<ffi::AnyBuffer> scratch,
                   Blocking a_blocking, Blocking b_blocking, bool has_bias, bool accumulates,
                   bool gelu, int64_t sm_count) {
  GemmSizes sizes;
  RETURN_IF_ERROR(CheckProduct(device, a, b, b_scales, b_blocking, *out, sizes));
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
  Batched lhs, rhs;
  RETURN_IF_ERROR(Prepare(a, a_scales, a_blocking, workspace, stream, lhs));
  RETURN_IF_ERROR(Prepare(b, b_scales, b_blocking, workspace, stream, rhs));
  void* aligned;  // Taking nothing aligns the rest, which is cuBLASLt's.
  RETURN_IF_ERROR(Take(workspace, 0, aligned));

  int multiprocessors;
  RETURN_IF_ERROR(CountMultiprocessors("fp8_gemm", device, multiprocessors));
  const int32_t sm_target = std::clamp<int64_t>(sm_count, 0, multiprocessors);

  // cuBLASLt has no batched form of the blockwise product.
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
