// The checks that the FP8 GEMMs' handlers share, for out[G, M, N] = a[G, M, K] @ b[G, N, K].mT.
//
// Scales of 1x128 blocks are column-major in each matrix. Everything else is row-major.
#pragma once

#include "handlers/checks.h"
#include "kernels/sm90_gemm/problem.h"

namespace jaxbf16 {

struct GemmSizes {
  int64_t batch, m, n, k;
};

inline ffi::Error CheckOperand(std::string_view name, ffi::AnyBuffer values, ffi::AnyBuffer scales,
                               Blocking blocking, int64_t batch, int64_t rows, int64_t k) {
  if (blocking != Blocking::kRow && blocking != Blocking::kTile) {
    return Invalid(name, " must be in 1x128 or 128x128 blocks");
  }
  RETURN_IF_ERROR(CheckBuffer(name, values, {ffi::F8E4M3FN, ffi::F8E5M2}, {batch, rows, k}));
  return CheckBuffer(Concat(name, ".scales"), scales, {ffi::F32},
                     {batch, ScaleRows(blocking, rows), CeilDiv(k, kBlock)});
}

// Checks an activation of `moe`. Its values may be in the order of the tokens, for the kernel to
// gather, but its 1x128 scales are always in the order of the sorted rows.
inline ffi::Error CheckRowsOrTokens(ffi::AnyBuffer values, ffi::AnyBuffer scales, int64_t rows,
                                    int64_t k) {
  RETURN_IF_ERROR(CheckRank("moe: x", values, 3));
  RETURN_IF_ERROR(
      CheckBuffer("moe: x", values, {ffi::F8E4M3FN, ffi::F8E5M2}, {1, values.dimensions()[1], k}));
  return CheckBuffer("moe: x.scales", scales, {ffi::F32}, {1, rows, CeilDiv(k, kBlock)});
}

inline gemm::Operand OperandOf(ffi::AnyBuffer values, ffi::AnyBuffer scales, Blocking blocking) {
  return {values.untyped_data(), DTypeOf(values.element_type()), scales.typed_data<float>(),
          blocking};
}

// Checks the device, b and the result. The caller checks a's format and scales, because a may not
// be in FP8 yet. With a `depth`, the result has so many matrices for each product.
inline ffi::Error CheckGemm(int device, ffi::AnyBuffer a, ffi::AnyBuffer b, ffi::AnyBuffer b_scales,
                            Blocking b_blocking, ffi::AnyBuffer out, GemmSizes& sizes,
                            int64_t depth = 1) {
  RETURN_IF_ERROR(CheckHopper("fp8_gemm", device));
  RETURN_IF_ERROR(CheckRank("fp8_gemm: a", a, 3));
  RETURN_IF_ERROR(CheckRank("fp8_gemm: b", b, 3));
  sizes = {a.dimensions()[0], a.dimensions()[1], b.dimensions()[1], a.dimensions()[2]};
  const auto [batch, m, n, k] = sizes;
  RETURN_IF_ERROR(CheckOperand("fp8_gemm: b", b, b_scales, b_blocking, batch, n, k));
  return CheckBuffer("fp8_gemm: the result", out, {ffi::BF16, ffi::F16, ffi::F32},
                     {batch * depth, m, n});
}

struct Addends {
  const void *bias = nullptr, *accumulator = nullptr;
  ffi::DataType bias_type = ffi::F32;
};

// `operands` holds the bias if `has_bias`, and then the accumulator if `accumulates`.
inline ffi::Error TakeAddends(const ffi::RemainingArgs& operands, bool has_bias,
                              std::initializer_list<ffi::DataType> bias_types, bool accumulates,
                              ffi::AnyBuffer out, Addends& addends) {
  if (const size_t count = has_bias + accumulates; operands.size() != count) {
    return Invalid("fp8_gemm: needs ", count, " addends, got ", operands.size());
  }
  if (has_bias) {
    const auto bias = operands.get<ffi::AnyBuffer>(0);
    if (bias.has_error()) return bias.error();
    RETURN_IF_ERROR(CheckBuffer("fp8_gemm: bias", *bias, bias_types, {out.dimensions().back()}));
    addends.bias = bias->untyped_data(), addends.bias_type = bias->element_type();
  }
  if (accumulates) {
    const auto accumulator = operands.get<ffi::AnyBuffer>(has_bias);
    if (accumulator.has_error()) return accumulator.error();
    RETURN_IF_ERROR(
        CheckBuffer("fp8_gemm: accumulate", *accumulator, {out.element_type()}, ShapeOf(out)));
    addends.accumulator = accumulator->untyped_data();
  }
  return ffi::Error::Success();
}

}  // namespace jaxbf16
