// What the handlers of ragged ops check: sizes[E, G], and room for their table.
#pragma once

#include "handlers/checks.h"
#include "kernels/common/groups.h"

namespace jaxbf16 {

// Each example has `rows` rows.
inline ffi::Error TakeGroups(std::string_view op, ffi::AnyBuffer sizes, int64_t rows,
                             ffi::AnyBuffer table, Groups& groups) {
  const std::string name = Concat(op, ": group_sizes");
  RETURN_IF_ERROR(CheckRank(name, sizes, 2));
  RETURN_IF_ERROR(CheckBuffer(name, sizes, {ffi::S32}, ShapeOf(sizes)));
  const int64_t examples = sizes.dimensions()[0], count = sizes.dimensions()[1];
  const int64_t spans = examples * (count + 1) + 1;
  if (std::min({examples, count, rows}) < 1 || std::max(rows, spans) > kLongestAxis ||
      MostPieces(examples, count, rows, kBlock) * kBlock > kLongestAxis) {
    return Invalid(op, ": the rows, with each group padded to 128, must number from 1 to ",
                   kLongestAxis, ", got ", rows, " and group_sizes of shape ",
                   Listed(sizes.dimensions()));
  }
  RETURN_IF_ERROR(CheckBuffer(Concat(op, ": the table"), table, {ffi::S32}, {spans, 3}));
  static_assert(sizeof(Span) == 3 * sizeof(int32_t));
  groups = {static_cast<Span*>(table.untyped_data()), int32_t(examples), int32_t(count)};
  return ffi::Error::Success();
}

}  // namespace jaxbf16
