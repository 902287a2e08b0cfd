// The handler of `quantize`: x[G, R, C] gives values and scales for each orientation asked for.
#include <limits>

#include "handlers/handlers.h"
#include "kernels/quantize/tile.cuh"

namespace jaxbf16::quantize {
namespace {

// Four resident blocks keep enough loads in flight while some of them compute.
template <typename Pair, __nv_fp8_interpretation_t kFormat>
__global__ void __launch_bounds__(kThreads, sizeof(Pair) == 4 ? 4 : 2)
    Kernel(const Problem p, Grid grid) {
  __shared__ Shared shared;
  if (p.starts_next) cudaTriggerProgrammaticLaunchCompletion();
  const Tile tile(p, grid);
  Octet<Pair> patch[kPatch];
  tile.Read<Pair>(p, [&](int i, const Octet<Pair>& row) { patch[i] = row; }, p.x);
  Write<kFormat>(p, tile, patch, shared);
}

template <__nv_fp8_interpretation_t kFormat>
auto KernelFor(ffi::DataType input) {
  if (input == ffi::BF16) return Kernel<__nv_bfloat162, kFormat>;
  if (input == ffi::F16) return Kernel<__half2, kFormat>;
  return Kernel<float2, kFormat>;
}

// Checks the next two results as the values and scales of one orientation.
ffi::Error TakeOutput(const ffi::RemainingRets& results, size_t& next, const Shape& shape,
                      ffi::DataType type, Blocking blocking, Output& output) {
  if (blocking == Blocking::kNone) return ffi::Error::Success();
  if (blocking != Blocking::kRow && blocking != Blocking::kColumn && blocking != Blocking::kTile) {
    return Invalid("quantize: unknown blocking ", static_cast<int>(blocking));
  }
  auto values = results.get<ffi::AnyBuffer>(next++), scales = results.get<ffi::AnyBuffer>(next++);
  if (values.has_error() || scales.has_error()) {
    return Invalid("quantize: needs ", next, " results, got ", results.size());
  }
  RETURN_IF_ERROR(CheckBuffer("quantize: values", **values, {type}, shape));
  RETURN_IF_ERROR(
      CheckBuffer("quantize: scales", **scales, {ffi::F32},
                  {shape[0], ScaleRows(blocking, shape[1]), ScaleColumns(blocking, shape[2])}));
  output = {blocking, static_cast<uint8_t*>((*values)->untyped_data()),
            (*scales)->typed_data<float>()};
  return ffi::Error::Success();
}

ffi::Error Quantize(cudaStream_t stream, int32_t device, ffi::AnyBuffer x,
                    ffi::RemainingRets results, Blocking row_major, Blocking column_major,
                    bool e5m2, bool power_of_two) {
  RETURN_IF_ERROR(CheckHopper("quantize", device));
  RETURN_IF_ERROR(CheckRank("quantize: x", x, 3));
  const Shape shape = ShapeOf(x);
  RETURN_IF_ERROR(CheckBuffer("quantize: x", x, {ffi::BF16, ffi::F16, ffi::F32}, shape));
  Problem p = ProblemFor(x, power_of_two);
  RETURN_IF_ERROR(TakeOutputs(results, shape[0], e5m2, row_major, column_major, {&p}));
  return Launch(p, shape[0], x.element_type(), e5m2, stream);
}

}  // namespace

Problem ProblemFor(ffi::AnyBuffer x, bool power_of_two) {
  const int64_t rows = x.dimensions()[1];
  return {.x = x.untyped_data(),
          .rows = rows,
          .columns = x.dimensions()[2],
          .padded_rows = rows,
          .power_of_two = power_of_two};
}

ffi::Error TakeOutputs(const ffi::RemainingRets& results, int64_t matrices, bool e5m2,
                       Blocking row_major, Blocking column_major,
                       std::initializer_list<Problem*> problems) {
  if (column_major == Blocking::kRow) {
    return Invalid("quantize: 1x128 blocks cannot be written column-major");
  }
  const ffi::DataType type = e5m2 ? ffi::F8E5M2 : ffi::F8E4M3FN;
  size_t next = 0;
  for (Problem* p : problems) {
    const Shape shape = {matrices, p->rows, p->columns},
                padded = {matrices, p->padded_rows, p->columns};
    RETURN_IF_ERROR(TakeOutput(results, next, shape, type, row_major, p->row_major));
    RETURN_IF_ERROR(TakeOutput(results, next, padded, type, column_major, p->column_major));
  }
  if (next == results.size()) return ffi::Error::Success();
  return Invalid("quantize: needs ", next, " results, got ", results.size());
}

ffi::Error GridFor(const Problem& p, int64_t matrices, Grid& grid) {
  const int64_t down = CeilDiv(p.padded_rows, kBlock), across = CeilDiv(p.columns, kBlock);
  if (matrices * down * across > std::numeric_limits<int32_t>::max()) {
    return Invalid("quantize: x must have fewer than 2^31 tiles, got shape ",
                   Listed(Shape{matrices, p.rows, p.columns}));
  }
  grid = {uint32_t(down), uint32_t(across), uint32_t(matrices * down * across)};
  return ffi::Error::Success();
}

ffi::Error Launch(const Problem& p, int64_t matrices, ffi::DataType input, bool e5m2,
                  cudaStream_t stream) {
  Grid grid;
  RETURN_IF_ERROR(GridFor(p, matrices, grid));
  const auto kernel = e5m2 ? KernelFor<__NV_E5M2>(input) : KernelFor<__NV_E4M3>(input);
  if (grid.tiles) kernel<<<grid.tiles, kThreads, 0, stream>>>(p, grid);
  return CheckCuda("quantize", cudaGetLastError());
}

DEFINE_HANDLER(Jaxbf16Quantize, Quantize,
               BindStreamAndDevice()
                   .Arg<ffi::AnyBuffer>()  // x
                   .RemainingRets()
                   .Attr<Blocking>("row_major")
                   .Attr<Blocking>("column_major")
                   .Attr<bool>("e5m2")
                   .Attr<bool>("power_of_two"));

}  // namespace jaxbf16::quantize
