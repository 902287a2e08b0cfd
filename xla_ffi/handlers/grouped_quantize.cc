// The handler that quantizes x[1, E * rows, C] for the grouped GEMMs, given sizes[E, G].
//
// The row-major result has x's rows in 1x128 blocks. The column-major result pads each group with
// zeros to whole blocks of 128 rows. Rows that are in no group count as zeros.
#include "handlers/handlers.h"
#include "handlers/quantize.h"

namespace jaxbf16 {
namespace {

ffi::Error GroupedQuantize(cudaStream_t stream, int32_t device, ffi::AnyBuffer x,
                           ffi::AnyBuffer sizes, ffi::Result<ffi::AnyBuffer> table,
                           ffi::RemainingRets results, Blocking row_major, Blocking column_major,
                           bool e5m2, bool power_of_two, int64_t rows) {
  RETURN_IF_ERROR(CheckHopper("ragged_dot", device));
  RETURN_IF_ERROR(CheckRank("ragged_dot: x", x, 3));
  quantize::Problem p{.x = x.untyped_data(), .power_of_two = power_of_two};
  RETURN_IF_ERROR(TakeGroups("ragged_dot", sizes, rows, *table, p.groups));
  p.rows = p.groups.examples * rows, p.columns = x.dimensions()[2];
  p.padded_rows = MaxRowTiles(p.groups.examples, p.groups.groups, rows, kBlock) * kBlock;
  RETURN_IF_ERROR(
      CheckBuffer("ragged_dot: x", x, {ffi::BF16, ffi::F16, ffi::F32}, {1, p.rows, p.columns}));
  if (row_major != Blocking::kRow && row_major != Blocking::kNone) {
    return Invalid("ragged_dot: row-major results must be in 1x128 blocks");
  }
  RETURN_IF_ERROR(TakeQuantizeOutputs(results, 1, e5m2, row_major, column_major, p));

  RETURN_IF_ERROR(CheckCuda(
      "ragged_dot", BuildGroupTable(p.groups, sizes.typed_data<int32_t>(), rows, kBlock, stream)));
  return RunQuantize(p, 1, x.element_type(), e5m2, stream);
}

}  // namespace

DEFINE_HANDLER(Jaxbf16GroupedQuantize, GroupedQuantize,
               BindStreamAndDevice()
                   .Arg<ffi::AnyBuffer>()  // x
                   .Arg<ffi::AnyBuffer>()  // sizes
                   .Ret<ffi::AnyBuffer>()  // table
                   .RemainingRets()
                   .Attr<Blocking>("row_major")
                   .Attr<Blocking>("column_major")
                   .Attr<bool>("e5m2")
                   .Attr<bool>("power_of_two")
                   .Attr<int64_t>("rows"));

}  // namespace jaxbf16
