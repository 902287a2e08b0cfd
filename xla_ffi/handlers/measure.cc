// The handler that measures what quantizing does to x[G, R, C], in one blocking or two.
//
// For each blocking it gives [6, G, ...]: six totals, each in the shape of the scales.
#include "kernels/quantize/measure.h"

#include "handlers/handlers.h"
#include "handlers/quantize.h"

namespace jaxbf16 {
namespace {

ffi::Error TakeTotals(const ffi::RemainingRets& results, size_t index, const Shape& shape,
                      Blocking blocking, quantize::Totals& totals) {
  if (blocking != Blocking::kRow && blocking != Blocking::kColumn && blocking != Blocking::kTile) {
    return Invalid("measure: unknown blocking ", static_cast<int>(blocking));
  }
  auto result = results.get<ffi::AnyBuffer>(index);
  if (result.has_error()) return result.error();
  const int64_t rows = ScaleRows(blocking, shape[1]), columns = ScaleColumns(blocking, shape[2]);
  RETURN_IF_ERROR(CheckBuffer("measure: totals", **result, {ffi::F32},
                              {quantize::kTotals, shape[0], rows, columns}));
  totals = {blocking, (*result)->typed_data<float>(), shape[0] * rows * columns};
  return ffi::Error::Success();
}

ffi::Error Measure(cudaStream_t stream, int32_t device, ffi::AnyBuffer x,
                   ffi::RemainingRets results, Blocking first, Blocking second, bool e5m2,
                   bool power_of_two) {
  RETURN_IF_ERROR(CheckHopper("measure", device));
  RETURN_IF_ERROR(CheckRank("measure: x", x, 3));
  const Shape shape = ShapeOf(x);
  RETURN_IF_ERROR(CheckBuffer("measure: x", x, {ffi::BF16, ffi::F16, ffi::F32}, shape));
  const size_t count = second == Blocking::kNone ? 1 : 2;
  if (results.size() != count) {
    return Invalid("measure: needs ", count, " results, got ", results.size());
  }
  quantize::Totals totals[2];
  for (size_t i = 0; i < count; ++i) {
    RETURN_IF_ERROR(TakeTotals(results, i, shape, i ? second : first, totals[i]));
  }
  const quantize::Problem p = QuantizeProblemFor(x, power_of_two);
  quantize::Grid grid;
  RETURN_IF_ERROR(QuantizeGridFor(p, shape[0], grid));
  return CheckCuda("measure", quantize::LaunchMeasure(p, totals[0], totals[1], grid,
                                                      DTypeOf(x.element_type()), e5m2, stream));
}

}  // namespace

DEFINE_HANDLER(Jaxbf16Measure, Measure,
               BindStreamAndDevice()
                   .Arg<ffi::AnyBuffer>()  // x
                   .RemainingRets()
                   .Attr<Blocking>("first")
                   .Attr<Blocking>("second")
                   .Attr<bool>("e5m2")
                   .Attr<bool>("power_of_two"));

}  // namespace jaxbf16
