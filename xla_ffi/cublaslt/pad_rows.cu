#include "cublaslt/pad_rows.h"
#include "kernels/common/blocks.h"

namespace jaxbf16::cublaslt {
namespace {

__global__ void PadRowsKernel(const float* in, float* out, int64_t size, int64_t width,
                              int64_t stride) {
  const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < size) out[i] = i % stride < width ? in[i / stride * width + i % stride] : 0.0f;
}

}  // namespace

cudaError_t PadRows(const float* in, float* out, int64_t size, int64_t width, int64_t stride,
                    cudaStream_t stream) {
  constexpr int kThreads = 256;
  PadRowsKernel<<<CeilDiv(size, kThreads), kThreads, 0, stream>>>(in, out, size, width, stride);
  return cudaGetLastError();
}

}  // namespace jaxbf16::cublaslt
