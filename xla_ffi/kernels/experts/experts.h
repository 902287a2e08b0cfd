// The host's entry points to the kernels of `moe` that are not its wgmma GEMMs.
//
// A choice is one of a token's k experts, and choice i belongs to token i / k. Sorting gives each
// valid choice a row. An expert's rows follow the order of the choices, and start at a multiple of
// 128, so every tile of a GEMM is whole and has one expert. The rows in between are padding.
#pragma once

#include <cuda_bf16.h>

#include "kernels/quantize/quantize.h"

namespace jaxbf16::experts {

inline constexpr int kMaxExperts = 1024;  // Their counts must fit in smem.
inline constexpr int kMaxSortCtas = 128;

// The router's choices. An index outside [0, count) is invalid.
struct Choices {
  const int32_t* experts;
  int32_t tokens, per_token, count;
};

// A row of padding, and the row of an invalid choice, are marked with -1.
struct Sorted {
  GroupSpan* spans;  // A `GroupTable` of one example, with row tiles of 128 and no ungrouped rows.
  int32_t* row_of_choice;
  int32_t *choice_of_row, *token_of_row;
  int32_t rows;
};

// `scratch` has room for kMaxSortCtas counts of each expert.
cudaError_t LaunchSort(const Choices& choices, const Sorted& sorted, int32_t* scratch,
                       cudaStream_t stream);

// Each token's result is the float32 sum of its choices' rows, times their weights if there are
// any.
struct Combination {
  const __nv_bfloat16* rows;
  const int32_t* row_of_choice;
  const float* weights;
  __nv_bfloat16* out;
  int64_t tokens;
  int32_t per_token, columns;  // The columns are a multiple of 8.
};

cudaError_t LaunchCombine(const Combination& combination, cudaStream_t stream);

// Tokens in 1x128 blocks. The scales are column-major, and already in the order of the rows.
struct QuantizedTokens {
  const uint8_t* values;
  const float* scales;
  const int32_t* token_of_row;
};

// Gathers a token for each row, and quantizes those again, into the problem's column-major output.
// The problem has whole tiles. Those past the last expert's rows are left unwritten.
cudaError_t LaunchRequantize(const quantize::Problem& problem, quantize::Grid grid,
                             QuantizedTokens tokens, bool e5m2, cudaStream_t stream);

// [experts, N, K] in e4m3, in whole 128x128 blocks.
struct Weight {
  const uint8_t* values;
  const float* scales;
};

// The whole forward pass, for so few choices that each may as well read its own expert.
struct FewTokens {
  Choices choices;
  const float* weights;
  const __nv_bfloat16* x;
  Weight gate, up, down;
  __nv_bfloat16 *hidden, *out;  // `hidden` is scratch, with a row for each choice.
  int32_t width, hidden_width;
  bool power_of_two;
};

cudaError_t LaunchFewTokens(const FewTokens& problem, cudaStream_t stream);

}  // namespace jaxbf16::experts
