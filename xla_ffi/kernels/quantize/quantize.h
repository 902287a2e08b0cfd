// The way into the kernel of `quantize`, for the handlers that launch it.
#pragma once

#include "handlers/checks.h"
#include "kernels/common/groups.h"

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
  int64_t padded_rows;  // Those of the column-major result. Without groups, they are x's.
  Output row_major, column_major;
  bool power_of_two;
  bool starts_next = false;  // The stream's next kernel may start, and waits for what it needs.
  Groups groups;             // If it has spans, each of their pieces is one row of tiles.
};

// For x[G, R, C], with no groups, and no outputs yet.
Problem ProblemFor(ffi::AnyBuffer x, bool power_of_two);

// Checks `results` as the values and scales of each orientation, for each problem in turn.
ffi::Error TakeOutputs(const ffi::RemainingRets& results, int64_t matrices, bool e5m2,
                       Blocking row_major, Blocking column_major,
                       std::initializer_list<Problem*> problems);

// A thread block for each tile of each matrix.
struct Grid {
  uint32_t down, across, tiles;
};

ffi::Error GridFor(const Problem& problem, int64_t matrices, Grid& grid);

// For `matrices` of x, in bf16, f16 or f32.
ffi::Error Launch(const Problem& problem, int64_t matrices, ffi::DataType input, bool e5m2,
                  cudaStream_t stream);

}  // namespace jaxbf16::quantize
