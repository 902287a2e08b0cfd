// The kernel that pads rows of scales to the length that cuBLASLt expects.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace jaxbf16::cublaslt {

// Copies rows of `width` floats into zero-padded rows of `stride`. `out` has `size` floats in all.
cudaError_t PadRows(const float* in, float* out, int64_t size, int64_t width, int64_t stride,
                    cudaStream_t stream);

}  // namespace jaxbf16::cublaslt
