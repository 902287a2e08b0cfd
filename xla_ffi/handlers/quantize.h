// What the handlers that launch a quantize kernel have in common. quantize.cc defines these.
#pragma once

#include "handlers/checks.h"
#include "kernels/quantize/quantize.h"

namespace jaxbf16 {

// Describes x[G, R, C], with no groups and no outputs yet.
quantize::Problem QuantizeProblemFor(ffi::AnyBuffer x, bool power_of_two);

// Checks that the tiles of so many matrices fit one grid.
ffi::Error QuantizeGridFor(const quantize::Problem& problem, int64_t matrices,
                           quantize::Grid& grid);

// Checks `results`, and makes them the problem's outputs. They are the values and scales of each
// layout that was asked for.
ffi::Error TakeQuantizeOutputs(const ffi::RemainingRets& results, int64_t matrices, bool e5m2,
                               Blocking row_major, Blocking column_major,
                               quantize::Problem& problem);

// Does the same for the gradients of gate and up, whose problems have no outputs yet, and then for
// their product in the blocking `product`.
ffi::Error TakeSwigluGradients(const ffi::RemainingRets& results, int64_t matrices, bool e5m2,
                               Blocking row_major, Blocking column_major, Blocking product,
                               bool product_in_e5m2, quantize::SwigluGradients& problems);

// Checks the size of the grid, and launches the kernel for `matrices` matrices of the type `input`.
ffi::Error RunQuantize(const quantize::Problem& problem, int64_t matrices, ffi::DataType input,
                       bool e5m2, cudaStream_t stream);

}  // namespace jaxbf16
