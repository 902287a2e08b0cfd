// The host's entry point to the kernel that measures what quantizing does to each block.
#pragma once

#include "kernels/quantize/quantize.h"

namespace jaxbf16::quantize {

// The order of the totals. `Totals` in jaxbf16/_ops/totals.py describes them.
enum Total { kAmax, kError, kNorm, kNonzero, kUnderflow, kNonfinite, kTotals };

// `data` holds one array for each total, `stride` floats apart. Each is laid out as the scales of a
// row-major `Output` are.
struct Totals {
  Blocking blocking = Blocking::kNone;
  float* data = nullptr;
  int64_t stride = 0;
};

// Measures the problem's x, whose type is bf16, f16 or f32, in one or two blockings.
cudaError_t LaunchMeasure(const Problem& problem, Totals first, Totals second, Grid grid,
                          DType type, bool e5m2, cudaStream_t stream);

}  // namespace jaxbf16::quantize
