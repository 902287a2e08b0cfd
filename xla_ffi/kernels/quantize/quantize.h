// The host's entry points to the kernels that quantize a batch of matrices to blockwise FP8.
#pragma once

#include "kernels/common/dtype.h"
#include "kernels/common/groups.h"

namespace jaxbf16::quantize {

// Scales are laid out as the GEMM reads them: column-major for 1x128 blocks, row-major for 128x1
// blocks, and like their values for 128x128 blocks.
struct Output {
  Blocking blocking = Blocking::kNone;
  uint8_t* values = nullptr;
  float* scales = nullptr;
};

struct Problem {
  const void* x;
  int64_t rows, columns;
  int64_t padded_rows;  // The column-major result has this many. Only groups add any padding.
  Output row_major, column_major;
  bool power_of_two;
  bool launch_dependents = false;  // The next kernel may be a programmatic dependent launch.
  GroupTable groups;               // If it has spans, the grid's rows follow its row tiles.
};

// The grid has one CTA for each 128x128 tile of each matrix.
struct Grid {
  uint32_t row_tiles, column_tiles, ctas;
};

// Quantizes x, whose type is bf16, f16 or f32.
cudaError_t Launch(const Problem& problem, Grid grid, DType type, bool e5m2, cudaStream_t stream);

// Quantizes silu(gate) * up, where gate is the problem's x. Both inputs are bf16.
cudaError_t LaunchSwiglu(const Problem& problem, const void* up, Grid grid, bool e5m2,
                         cudaStream_t stream);

// `of_gate` has gate as its x, in bf16, and gate's gradient as its outputs. `of_up` has the same
// for up. `of_product` has no x, and may ask for silu(gate) * up, column-major.
struct SwigluGradients {
  Problem of_gate, of_up, of_product;
};

// Computes and quantizes those outputs from dh, the gradient of silu(gate) * up in bf16.
cudaError_t LaunchSwigluGradients(const SwigluGradients& problems, const void* dh, Grid grid,
                                  bool e5m2, bool product_in_e5m2, cudaStream_t stream);

// What makes the gradient of the logits from the terms of their softmax.
struct SoftmaxGradient {
  const float* factors;  // One for each 1x128 block of the terms, column-major.
  const int32_t* labels;
  const float* at_labels;  // For each row, the gradient in its label's column.
};

// Quantizes that gradient. The problem's x is one matrix of terms, in bf16.
cudaError_t LaunchSoftmaxGradient(const Problem& problem, const SoftmaxGradient& gradient,
                                  Grid grid, bool e5m2, cudaStream_t stream);

}  // namespace jaxbf16::quantize
