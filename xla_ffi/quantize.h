// The way into the kernel of `quantize`, for the handlers that launch it.
#pragma once

#include "checks.h"

namespace jaxbf16::quantize {

// Scales are laid out for the GEMM: those of 1x128 blocks column-major, those of 128x1 blocks
// row-major, and those of tiles like their values.
struct Output {
  Blocking blocking = Blocking::kNone;
  uint8_t* values = nullptr;
  float* scales = nullptr;
};

struct Problem {
  const void* x;
  int64_t rows, columns;
  uint32_t row_tiles, column_tiles;
  Output row_major, column_major;
  bool power_of_two;
  bool starts_next = false;  // The stream's next kernel may start, and waits for what it needs.
};

// For `matrices` of x, in bf16, f16 or f32. There must be from 1 to 2^31 - 1 tiles.
ffi::Error Launch(const Problem& problem, int64_t matrices, ffi::DataType input, bool e5m2,
                  cudaStream_t stream);

}  // namespace jaxbf16::quantize
