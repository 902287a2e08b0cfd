// The handlers of `moe` that sort, requantize and combine, and those for a few tokens.
//
// kernels/experts/experts.h explains the choices and their rows.
#include "kernels/experts/experts.h"

#include "handlers/gemm_checks.h"
#include "handlers/handlers.h"
#include "handlers/quantize.h"
#include "kernels/sm90_gemm/launch.h"

namespace jaxbf16 {
namespace {

using Buffer = ffi::AnyBuffer;
using Result = ffi::Result<ffi::AnyBuffer>;

__nv_bfloat16* AsBf16(Buffer buffer) { return static_cast<__nv_bfloat16*>(buffer.untyped_data()); }

// Checks an int32 [tokens, k], and gives its shape.
ffi::Error CheckChoices(std::string_view what, Buffer choices, Shape& shape) {
  RETURN_IF_ERROR(CheckRank(what, choices, 2));
  shape = ShapeOf(choices);
  RETURN_IF_ERROR(CheckBuffer(what, choices, {ffi::S32}, shape));
  if (shape[0] * shape[1] >= 1 && shape[0] * shape[1] <= kLongestAxis) return ffi::Error::Success();
  return Invalid(what, " must have from 1 to ", kLongestAxis, " elements, got ", Listed(shape));
}

ffi::Error Sort(cudaStream_t stream, int32_t device, Buffer chosen, Result table,
                Result row_of_choice, Result choice_of_row, Result token_of_row, Result scratch) {
  RETURN_IF_ERROR(CheckHopper("moe", device));
  Shape shape;
  RETURN_IF_ERROR(CheckChoices("moe: experts", chosen, shape));
  RETURN_IF_ERROR(CheckRank("moe: the scratch", *scratch, 2));
  const int64_t count = scratch->dimensions()[1];
  const int64_t rows = MaxRowTiles(1, count, shape[0] * shape[1], kBlock) * kBlock;
  if (count < 1 || count > experts::kMaxExperts) {
    return Invalid("moe: sorts among 1 to ", experts::kMaxExperts, " experts, got ", count);
  }
  RETURN_IF_ERROR(CheckWholeBlocks("moe: the rows", rows));
  RETURN_IF_ERROR(CheckBuffer("moe: the table", *table, {ffi::S32}, {count + 2, 3}));
  RETURN_IF_ERROR(CheckBuffer("moe: the choices' rows", *row_of_choice, {ffi::S32}, shape));
  RETURN_IF_ERROR(CheckBuffer("moe: the rows' choices", *choice_of_row, {ffi::S32}, {rows}));
  RETURN_IF_ERROR(CheckBuffer("moe: the rows' tokens", *token_of_row, {ffi::S32}, {rows}));
  RETURN_IF_ERROR(
      CheckBuffer("moe: the scratch", *scratch, {ffi::S32}, {experts::kMaxSortCtas, count}));

  const auto ints = [](Buffer buffer) { return buffer.typed_data<int32_t>(); };
  const experts::Choices choices{ints(chosen), int32_t(shape[0]), int32_t(shape[1]),
                                 int32_t(count)};
  const experts::Sorted sorted{static_cast<GroupSpan*>(table->untyped_data()), ints(*row_of_choice),
                               ints(*choice_of_row), ints(*token_of_row), int32_t(rows)};
  return CheckCuda("moe", experts::LaunchSort(choices, sorted, ints(*scratch), stream));
}

// `weights` holds a float32 array like `row_of_choice`, or nothing.
ffi::Error Combine(cudaStream_t stream, int32_t device, Buffer rows, Buffer row_of_choice,
                   ffi::RemainingArgs weights, Result out) {
  RETURN_IF_ERROR(CheckHopper("moe", device));
  Shape shape;
  RETURN_IF_ERROR(CheckChoices("moe: the choices' rows", row_of_choice, shape));
  RETURN_IF_ERROR(CheckRank("moe: the rows", rows, 3));
  const int64_t columns = rows.dimensions()[2];
  RETURN_IF_ERROR(CheckWholeBlocks("moe: the columns", columns));
  RETURN_IF_ERROR(CheckBuffer("moe: the rows", rows, {ffi::BF16}, ShapeOf(rows)));
  RETURN_IF_ERROR(CheckBuffer("moe: the result", *out, {ffi::BF16}, {shape[0], columns}));
  experts::Combination c{AsBf16(rows),    row_of_choice.typed_data<int32_t>(),
                         nullptr,         AsBf16(*out),
                         shape[0],        int32_t(shape[1]),
                         int32_t(columns)};
  if (!weights.empty()) {
    const Buffer given = *weights.get<Buffer>(0);
    RETURN_IF_ERROR(CheckBuffer("moe: weights", given, {ffi::F32}, shape));
    c.weights = given.typed_data<float>();
  }
  return CheckCuda("moe", experts::LaunchCombine(c, stream));
}

ffi::Error Requantize(cudaStream_t stream, int32_t device, Buffer x, Buffer x_scales,
                      Buffer token_of_row, ffi::RemainingRets results, Blocking blocking,
                      bool power_of_two) {
  RETURN_IF_ERROR(CheckHopper("moe", device));
  RETURN_IF_ERROR(CheckRank("moe: the tokens", x, 3));
  const int64_t columns = x.dimensions()[2];
  const int64_t rows = token_of_row.element_count();
  RETURN_IF_ERROR(CheckRowsOrTokens(x, x_scales, rows, columns));
  RETURN_IF_ERROR(CheckBuffer("moe: the rows' tokens", token_of_row, {ffi::S32}, {rows}));
  RETURN_IF_ERROR(CheckWholeBlocks("moe: the rows", rows));
  RETURN_IF_ERROR(CheckWholeBlocks("moe: the columns", columns));

  const bool e5m2 = x.element_type() == ffi::F8E5M2;
  quantize::Problem p{
      .rows = rows, .columns = columns, .padded_rows = rows, .power_of_two = power_of_two};
  RETURN_IF_ERROR(TakeQuantizeOutputs(results, 1, e5m2, Blocking::kNone, blocking, p));
  quantize::Grid grid;
  RETURN_IF_ERROR(QuantizeGridFor(p, 1, grid));
  const experts::QuantizedTokens from{static_cast<const uint8_t*>(x.untyped_data()),
                                      x_scales.typed_data<float>(),
                                      token_of_row.typed_data<int32_t>()};
  return CheckCuda("moe", experts::LaunchRequantize(p, grid, from, e5m2, stream));
}

ffi::Error TakeWeight(Buffer w, Buffer scales, const Shape& shape, experts::Weight& weight) {
  RETURN_IF_ERROR(CheckBuffer("moe: a weight", w, {ffi::F8E4M3FN}, shape));
  RETURN_IF_ERROR(
      CheckOperand("moe: a weight", w, scales, Blocking::kTile, shape[0], shape[1], shape[2]));
  weight = {static_cast<const uint8_t*>(w.untyped_data()), scales.typed_data<float>()};
  return ffi::Error::Success();
}

// Checks and fills in all but the routing weights and the result.
ffi::Error TakeFewTokens(Buffer x, Buffer chosen, Buffer gate, Buffer gate_scales, Buffer up,
                         Buffer up_scales, Buffer down, Buffer down_scales, Buffer hidden,
                         experts::FewTokens& p) {
  Shape shape;
  RETURN_IF_ERROR(CheckChoices("moe: experts", chosen, shape));
  RETURN_IF_ERROR(CheckRank("moe: w_gate", gate, 3));
  const int64_t count = gate.dimensions()[0], h = gate.dimensions()[1], d = gate.dimensions()[2];
  RETURN_IF_ERROR(CheckWholeBlocks("moe: D", d));
  RETURN_IF_ERROR(CheckWholeBlocks("moe: H", h));
  RETURN_IF_ERROR(CheckBuffer("moe: x", x, {ffi::BF16}, {shape[0], d}));
  RETURN_IF_ERROR(CheckBuffer("moe: the scratch", hidden, {ffi::BF16}, {shape[0], shape[1], h}));
  p.choices = {chosen.typed_data<int32_t>(), int32_t(shape[0]), int32_t(shape[1]), int32_t(count)};
  p.x = AsBf16(x), p.hidden = AsBf16(hidden), p.width = d, p.hidden_width = h;
  RETURN_IF_ERROR(TakeWeight(gate, gate_scales, {count, h, d}, p.gate));
  RETURN_IF_ERROR(TakeWeight(up, up_scales, {count, h, d}, p.up));
  return TakeWeight(down, down_scales, {count, d, h}, p.down);
}

ffi::Error FewTokens(cudaStream_t stream, int32_t device, Buffer x, Buffer chosen, Buffer weights,
                     Buffer gate, Buffer gate_scales, Buffer up, Buffer up_scales, Buffer down,
                     Buffer down_scales, Result out, Result hidden, bool power_of_two) {
  RETURN_IF_ERROR(CheckHopper("moe", device));
  experts::FewTokens p{.power_of_two = power_of_two};
  RETURN_IF_ERROR(
      TakeFewTokens(x, chosen, gate, gate_scales, up, up_scales, down, down_scales, *hidden, p));
  RETURN_IF_ERROR(CheckBuffer("moe: weights", weights, {ffi::F32}, ShapeOf(chosen)));
  RETURN_IF_ERROR(CheckBuffer("moe: the result", *out, {ffi::BF16}, ShapeOf(x)));
  p.weights = weights.typed_data<float>(), p.out = AsBf16(*out);
  return CheckCuda("moe", experts::LaunchFewTokens(p, stream));
}

// Gives a row for each choice, to be combined. Its bits are those of the GEMMs for sorted rows.
ffi::Error FewTokensInvariant(cudaStream_t stream, int32_t device, Buffer x, Buffer chosen,
                              Buffer gate, Buffer gate_scales, Buffer up, Buffer up_scales,
                              Buffer down, Buffer down_scales, Result rows, Result hidden,
                              bool power_of_two) {
  int num_sms;
  RETURN_IF_ERROR(CheckDevice("moe", device, num_sms));
  experts::FewTokens p{};
  RETURN_IF_ERROR(
      TakeFewTokens(x, chosen, gate, gate_scales, up, up_scales, down, down_scales, *hidden, p));
  const int32_t choices = chosen.element_count(), d = p.width, h = p.hidden_width;
  RETURN_IF_ERROR(CheckBuffer("moe: the rows", *rows, {ffi::BF16}, {1, choices, d}));
  if (const int64_t tiles = int64_t{choices} * (std::max(d, h) / gemm::kWgmmaM);
      tiles > kLongestAxis) {
    return Invalid("moe: the choices must have at most ", kLongestAxis, " tiles, got ", tiles);
  }
  const auto product = [&](const void* from, experts::Weight w, int32_t n, int32_t k, void* to) {
    return gemm::Problem{.batch = choices,
                         .m = 1,
                         .n = n,
                         .k = k,
                         .lhs = {.type = DType::kE4M3, .blocking = Blocking::kRow},
                         .rhs = {w.values, DType::kE4M3, w.scales, Blocking::kTile},
                         .out = {.values = to, .type = DType::kBf16},
                         .unquantized_lhs = {from, DType::kBf16, power_of_two},
                         .batch_invariant = true};
  };
  const gemm::Routing routing{p.choices.experts, p.choices.count, p.choices.per_token};
  return CheckCuda(
      "moe", gemm::LaunchFewChoicesSwiglu(
                 product(p.x, p.gate, h, d, p.hidden), product(p.x, p.up, h, d, p.hidden),
                 product(p.hidden, p.down, d, h, rows->untyped_data()), routing, num_sms, stream));
}

}  // namespace

DEFINE_HANDLER(Jaxbf16MoeSort, Sort,
               BindStreamAndDevice()
                   .Arg<Buffer>()    // chosen
                   .Ret<Buffer>()    // table
                   .Ret<Buffer>()    // row_of_choice
                   .Ret<Buffer>()    // choice_of_row
                   .Ret<Buffer>()    // token_of_row
                   .Ret<Buffer>());  // scratch

DEFINE_HANDLER(Jaxbf16MoeCombine, Combine,
               BindStreamAndDevice()
                   .Arg<Buffer>()    // rows
                   .Arg<Buffer>()    // row_of_choice
                   .RemainingArgs()  // weights
                   .Ret<Buffer>());

DEFINE_HANDLER(Jaxbf16MoeRequantize, Requantize,
               BindStreamAndDevice()
                   .Arg<Buffer>()  // x
                   .Arg<Buffer>()  // x_scales
                   .Arg<Buffer>()  // token_of_row
                   .RemainingRets()
                   .Attr<Blocking>("blocking")
                   .Attr<bool>("power_of_two"));

DEFINE_HANDLER(Jaxbf16MoeFewTokens, FewTokens,
               BindStreamAndDevice()
                   .Arg<Buffer>()  // x
                   .Arg<Buffer>()  // chosen
                   .Arg<Buffer>()  // weights
                   .Arg<Buffer>()  // gate
                   .Arg<Buffer>()  // gate_scales
                   .Arg<Buffer>()  // up
                   .Arg<Buffer>()  // up_scales
                   .Arg<Buffer>()  // down
                   .Arg<Buffer>()  // down_scales
                   .Ret<Buffer>()  // out
                   .Ret<Buffer>()  // hidden
                   .Attr<bool>("power_of_two"));

DEFINE_HANDLER(Jaxbf16MoeFewTokensInvariant, FewTokensInvariant,
               BindStreamAndDevice()
                   .Arg<Buffer>()  // x
                   .Arg<Buffer>()  // chosen
                   .Arg<Buffer>()  // gate
                   .Arg<Buffer>()  // gate_scales
                   .Arg<Buffer>()  // up
                   .Arg<Buffer>()  // up_scales
                   .Arg<Buffer>()  // down
                   .Arg<Buffer>()  // down_scales
                   .Ret<Buffer>()  // rows
                   .Ret<Buffer>()  // hidden
                   .Attr<bool>("power_of_two"));

}  // namespace jaxbf16
