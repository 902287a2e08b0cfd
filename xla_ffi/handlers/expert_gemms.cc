// The handlers of the GEMMs of `moe`, which take the table and the rows from its sort.
//
// An activation is [1, rows or tokens, K] in 1x128 blocks, with scales for the rows. A weight is
// [experts, N, K] in 128x128 blocks of e4m3. N and K are multiples of 128.
#include "handlers/gemm_checks.h"
#include "handlers/handlers.h"
#include "handlers/quantize.h"
#include "kernels/sm90_gemm/launch.h"

namespace jaxbf16 {
namespace {

using Buffer = ffi::AnyBuffer;
using Result = ffi::Result<ffi::AnyBuffer>;

// Checks the operands of a product with so many rows, and gives its problem, without a result.
ffi::Error MakeProblem(Buffer table, int64_t rows, Buffer x, Buffer x_scales, Buffer w,
                       Buffer w_scales, gemm::Problem& p) {
  RETURN_IF_ERROR(CheckRank("moe: w", w, 3));
  const int64_t count = w.dimensions()[0], n = w.dimensions()[1], k = w.dimensions()[2];
  for (const int64_t size : {rows, n, k}) RETURN_IF_ERROR(CheckWholeBlocks("moe: an axis", size));
  if (rows / kBlock * (n / kBlock) > kLongestAxis) {
    return Invalid("moe: at most ", kLongestAxis, " tiles fit, got ", rows, " rows of ", n);
  }
  RETURN_IF_ERROR(CheckBuffer("moe: the table", table, {ffi::S32}, {count + 2, 3}));
  RETURN_IF_ERROR(CheckBuffer("moe: w", w, {ffi::F8E4M3FN}, {count, n, k}));
  RETURN_IF_ERROR(CheckRowsOrTokens(x, x_scales, rows, k));
  RETURN_IF_ERROR(CheckOperand("moe: w", w, w_scales, Blocking::kTile, count, n, k));
  p = {.batch = int32_t(count),
       .m = int32_t(rows),
       .n = int32_t(n),
       .k = int32_t(k),
       .lhs = OperandOf(x, x_scales, Blocking::kRow),
       .rhs = OperandOf(w, w_scales, Blocking::kTile),
       .out = {.type = DType::kBf16},
       .grouping = gemm::Grouping::kM,
       .groups = {static_cast<GroupSpan*>(table.untyped_data()), 1, int32_t(count)}};
  return ffi::Error::Success();
}

// Checks the sort's two arrays, for a problem that gathers its rows from x.
ffi::Error TakeRows(Buffer choice_of_row, Buffer token_of_row, const gemm::Problem& p,
                    gemm::ExpertProducts& products) {
  RETURN_IF_ERROR(CheckBuffer("moe: the rows' choices", choice_of_row, {ffi::S32}, {p.m}));
  RETURN_IF_ERROR(CheckBuffer("moe: the rows' tokens", token_of_row, {ffi::S32}, {p.m}));
  products = {nullptr, choice_of_row.typed_data<int32_t>(), p.n};
  return ffi::Error::Success();
}

// Checks gate and up, which are [tokens, k, 2, N].
ffi::Error TakeProducts(Buffer buffer, int64_t tokens, gemm::ExpertProducts& products) {
  RETURN_IF_ERROR(CheckRank("moe: the products", buffer, 4));
  RETURN_IF_ERROR(CheckBuffer("moe: the products", buffer, {ffi::BF16},
                              {tokens, buffer.dimensions()[1], 2, products.columns}));
  products.values = static_cast<__nv_bfloat16*>(buffer.untyped_data());
  return ffi::Error::Success();
}

// `operands` holds x's values and scales and then w's, for each term.
ffi::Error SummedGemm(cudaStream_t stream, int32_t device, Buffer table,
                      ffi::RemainingArgs operands, Result out) {
  int num_sms;
  RETURN_IF_ERROR(CheckDevice("moe", device, num_sms));
  if (operands.size() != 4 && operands.size() != 8) {
    return Invalid("moe: needs 4 operands for each of 1 or 2 terms, got ", operands.size());
  }
  RETURN_IF_ERROR(CheckRank("moe: the result", *out, 3));
  const auto at = [&](size_t i) { return *operands.get<Buffer>(i); };
  std::vector<gemm::Problem> terms(operands.size() / 4);
  for (size_t i = 0; i < operands.size(); i += 4) {
    gemm::Problem& p = terms[i / 4];
    RETURN_IF_ERROR(
        MakeProblem(table, out->dimensions()[1], at(i), at(i + 1), at(i + 2), at(i + 3), p));
    RETURN_IF_ERROR(CheckBuffer("moe: x", at(i), {at(0).element_type()}, {1, p.m, p.k}));
    RETURN_IF_ERROR(CheckBuffer("moe: the result", *out, {ffi::BF16}, {1, p.m, p.n}));
    p.out.values = out->untyped_data();
  }
  return CheckCuda("moe", gemm::LaunchExpertSum(terms, num_sms, stream));
}

// `kept` holds a result for gate and up, or nothing. A last operand may alias it, and is not read.
ffi::Error SwigluGemm(cudaStream_t stream, int32_t device, Buffer table, Buffer choice_of_row,
                      Buffer token_of_row, Buffer x, Buffer x_scales, Buffer w_gate,
                      Buffer gate_scales, Buffer w_up, Buffer up_scales, ffi::RemainingArgs,
                      Result hidden, Result hidden_scales, ffi::RemainingRets kept,
                      bool power_of_two) {
  int num_sms;
  RETURN_IF_ERROR(CheckDevice("moe", device, num_sms));
  gemm::Problem gate, up;
  const int64_t rows = token_of_row.element_count();
  RETURN_IF_ERROR(MakeProblem(table, rows, x, x_scales, w_gate, gate_scales, gate));
  RETURN_IF_ERROR(MakeProblem(table, rows, x, x_scales, w_up, up_scales, up));
  RETURN_IF_ERROR(CheckBuffer("moe: x", x, {ffi::F8E4M3FN}, ShapeOf(x)));
  gemm::ExpertProducts products;
  RETURN_IF_ERROR(TakeRows(choice_of_row, token_of_row, gate, products));
  if (!kept.empty())
    RETURN_IF_ERROR(TakeProducts(**kept.get<Buffer>(0), x.dimensions()[1], products));
  constexpr std::string_view kHidden = "moe: the hidden activation";
  RETURN_IF_ERROR(CheckBuffer(kHidden, *hidden, {ffi::F8E4M3FN}, {1, rows, up.n}));
  RETURN_IF_ERROR(CheckOperand(kHidden, *hidden, *hidden_scales, Blocking::kRow, 1, rows, gate.n));
  const gemm::SwigluOutput out{hidden->untyped_data(), hidden_scales->typed_data<float>(),
                               power_of_two};
  return CheckCuda("moe", gemm::LaunchExpertSwiglu(gate, up, token_of_row.typed_data<int32_t>(),
                                                   products, out, num_sms, stream));
}

// The results after the terms of the weights' gradient are those of `swiglu_gradient_gemm`.
ffi::Error GradientGemm(cudaStream_t stream, int32_t device, Buffer table, Buffer choice_of_row,
                        Buffer token_of_row, Buffer dy, Buffer dy_scales, Buffer w, Buffer w_scales,
                        Buffer kept, Buffer weights, Result of_weights, ffi::RemainingRets results,
                        Blocking product, bool power_of_two) {
  int num_sms;
  RETURN_IF_ERROR(CheckDevice("moe", device, num_sms));
  gemm::Problem dh;
  RETURN_IF_ERROR(MakeProblem(table, token_of_row.element_count(), dy, dy_scales, w, w_scales, dh));
  gemm::ExpertProducts products;
  RETURN_IF_ERROR(TakeRows(choice_of_row, token_of_row, dh, products));
  const int64_t tokens = dy.dimensions()[1];
  RETURN_IF_ERROR(TakeProducts(kept, tokens, products));
  const int64_t per_token = kept.dimensions()[1];
  RETURN_IF_ERROR(CheckBuffer("moe: weights", weights, {ffi::F32}, {tokens, per_token}));
  RETURN_IF_ERROR(CheckBuffer("moe: the weights' gradient", *of_weights, {ffi::F32},
                              {tokens, per_token, dh.n / kBlock}));

  const quantize::Problem of_each{
      .rows = dh.m, .columns = dh.n, .padded_rows = dh.m, .power_of_two = power_of_two};
  quantize::SwigluGradients gradients = {of_each, of_each};
  RETURN_IF_ERROR(TakeSwigluGradients(results, 1, dh.lhs.type == DType::kE5M2, Blocking::kRow,
                                      Blocking::kColumn, product, false, gradients));
  quantize::Grid grid;
  RETURN_IF_ERROR(QuantizeGridFor(of_each, 1, grid));
  const gemm::RoutingWeights routing{weights.typed_data<float>(), of_weights->typed_data<float>()};
  return CheckCuda(
      "moe", gemm::LaunchExpertSwigluGradients(dh, token_of_row.typed_data<int32_t>(), products,
                                               routing, gradients, grid, num_sms, stream));
}

// Gives out[E, M, N] from a[1, M, rows] and b[1, N, rows]. `parts[pieces, M, N]` and `ranges` are
// scratch.
ffi::Error WgradGemm(cudaStream_t stream, int32_t device, Buffer table, Buffer a, Buffer a_scales,
                     Buffer b, Buffer b_scales, Result out, Result parts, Result ranges,
                     Blocking a_blocking) {
  int num_sms;
  RETURN_IF_ERROR(CheckDevice("moe", device, num_sms));
  for (const Buffer& own : {a, *out, *parts}) RETURN_IF_ERROR(CheckRank("moe: a matrix", own, 3));
  const int64_t count = out->dimensions()[0], m = out->dimensions()[1], n = out->dimensions()[2];
  const int64_t rows = a.dimensions()[2], pieces = parts->dimensions()[0];
  for (const int64_t size : {m, n, rows}) RETURN_IF_ERROR(CheckWholeBlocks("moe: an axis", size));
  if (std::max(count, pieces) * (m / kBlock) * (n / kBlock) > kLongestAxis) {
    return Invalid("moe: at most ", kLongestAxis, " tiles fit, got ", Listed(out->dimensions()));
  }
  RETURN_IF_ERROR(CheckBuffer("moe: the table", table, {ffi::S32}, {count + 2, 3}));
  RETURN_IF_ERROR(CheckOperand("moe: x", a, a_scales, a_blocking, 1, m, rows));
  RETURN_IF_ERROR(CheckOperand("moe: dy", b, b_scales, Blocking::kRow, 1, n, rows));
  RETURN_IF_ERROR(CheckBuffer("moe: dw", *out, {ffi::BF16, ffi::F16, ffi::F32}, ShapeOf(*out)));
  RETURN_IF_ERROR(CheckBuffer("moe: the parts", *parts, {ffi::F32}, {pieces, m, n}));
  RETURN_IF_ERROR(CheckBuffer("moe: the ranges", *ranges, {ffi::S32}, {count + pieces, 4}));
  static_assert(sizeof(gemm::KRange) == 4 * sizeof(int32_t));

  const gemm::Problem p = {
      .batch = int32_t(count),
      .m = int32_t(m),
      .n = int32_t(n),
      .k = int32_t(rows),
      .lhs = OperandOf(a, a_scales, a_blocking),
      .rhs = OperandOf(b, b_scales, Blocking::kRow),
      .out = {.values = out->untyped_data(), .type = DTypeOf(out->element_type())},
      .grouping = gemm::Grouping::kK,
      .groups = {static_cast<GroupSpan*>(table.untyped_data()), 1, int32_t(count)}};
  const gemm::Balancing balancing{static_cast<gemm::KRange*>(ranges->untyped_data()),
                                  parts->typed_data<float>(), int32_t(pieces)};
  return CheckCuda("moe", gemm::LaunchBalanced(p, balancing, num_sms, stream));
}

}  // namespace

DEFINE_HANDLER(Jaxbf16MoeSummedGemm, SummedGemm,
               BindStreamAndDevice()
                   .Arg<Buffer>()  // table
                   .RemainingArgs()
                   .Ret<Buffer>());

DEFINE_HANDLER(Jaxbf16MoeSwigluGemm, SwigluGemm,
               BindStreamAndDevice()
                   .Arg<Buffer>()  // table
                   .Arg<Buffer>()  // choice_of_row
                   .Arg<Buffer>()  // token_of_row
                   .Arg<Buffer>()  // x
                   .Arg<Buffer>()  // x_scales
                   .Arg<Buffer>()  // w_gate
                   .Arg<Buffer>()  // gate_scales
                   .Arg<Buffer>()  // w_up
                   .Arg<Buffer>()  // up_scales
                   .RemainingArgs()
                   .Ret<Buffer>()    // hidden
                   .Ret<Buffer>()    // hidden_scales
                   .RemainingRets()  // kept
                   .Attr<bool>("power_of_two"));

DEFINE_HANDLER(Jaxbf16MoeGradientGemm, GradientGemm,
               BindStreamAndDevice()
                   .Arg<Buffer>()  // table
                   .Arg<Buffer>()  // choice_of_row
                   .Arg<Buffer>()  // token_of_row
                   .Arg<Buffer>()  // dy
                   .Arg<Buffer>()  // dy_scales
                   .Arg<Buffer>()  // w
                   .Arg<Buffer>()  // w_scales
                   .Arg<Buffer>()  // kept
                   .Arg<Buffer>()  // weights
                   .Ret<Buffer>()  // of_weights
                   .RemainingRets()
                   .Attr<Blocking>("product")
                   .Attr<bool>("power_of_two"));

DEFINE_HANDLER(Jaxbf16MoeWgradGemm, WgradGemm,
               BindStreamAndDevice()
                   .Arg<Buffer>()  // table
                   .Arg<Buffer>()  // a
                   .Arg<Buffer>()  // a_scales
                   .Arg<Buffer>()  // b
                   .Arg<Buffer>()  // b_scales
                   .Ret<Buffer>()  // out
                   .Ret<Buffer>()  // parts
                   .Ret<Buffer>()  // ranges
                   .Attr<Blocking>("a_blocking"));

}  // namespace jaxbf16
