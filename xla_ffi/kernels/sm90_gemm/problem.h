// What the GEMM is asked to compute: out = lhs @ rhs.mT.
//
// `lhs` and `rhs` are the `a` and `b` of `fp8_gemm`. In this folder, A and B always mean the
// operands of wgmma, and the plan says which of the two each one is.
#pragma once

#include <cuda_bf16.h>

#include <cstdint>

#include "kernels/common/dtype.h"
#include "kernels/common/groups.h"

namespace jaxbf16::gemm {

// The values are row-major [batch, rows, K]. The scales are column-major for 1x128 blocks, and
// row-major for 128x128 blocks.
struct Operand {
  const void* values;
  DType type;
  const float* scales;
  Blocking blocking;
};

// A row-major [batch, M, K] array that the kernel quantizes itself, in 1x128 blocks.
struct UnquantizedOperand {
  const void* values = nullptr;
  DType type;
  bool power_of_two;
};

// The row-major [batch, M, N] result: gelu(product + bias + addend), rounded once.
struct Output {
  void* values;
  const void* bias = nullptr;    // It has N elements.
  const void* addend = nullptr;  // It has the type and shape of `values`, and may alias it.
  DType type, bias_type;
  bool gelu = false;
};

// Makes the result [batch, depth, M, N], of which the GEMM adds to one entry along `depth` in
// place. It needs `StoreMode::kTmaReduceAdd`.
struct StackEntry {
  const uint32_t* index = nullptr;  // It is on the device, as a loop's counter is.
  uint32_t depth = 1;
};

// The axis that a grouped GEMM divides among its groups. Its `batch` is the number of groups.
enum class Grouping : int32_t {
  kNone,
  kM,  // Only rhs is batched. Each row of lhs is multiplied by the rhs of its group.
  kK,  // Only the result is batched. Each of its matrices sums over one group's blocks of K.
};

// The blocks of K that one matrix of a K-grouped result sums over. If `begin` is negative, that
// matrix is left unwritten.
struct alignas(16) KRange {
  int32_t begin, end;
  int32_t group, siblings;  // For a piece: its group, and the number of pieces in that group.
};

struct Problem {
  int32_t batch, m, n, k;  // K must be a multiple of 16, because TMA needs aligned rows.
  Operand lhs, rhs;
  Output out;
  StackEntry stack;
  UnquantizedOperand unquantized_lhs;  // If given, it replaces the values and scales of lhs.

  // The bits of a row of the result must not depend on M.
  bool batch_invariant = false;

  // The previous kernel in the stream is still writing lhs, and allows a programmatic dependent
  // launch. Every other input is ready.
  bool lhs_is_pending = false;

  Grouping grouping = Grouping::kNone;
  GroupTable groups;
  bool groups_are_pending = false;   // The previous kernel writes the table, in the same way.
  const KRange* k_ranges = nullptr;  // If given, they replace the table.
};

// The scratch of launch_balanced.cu: a range for each group and piece, and each piece's product.
struct Balancing {
  KRange* ranges;
  float* parts;
  int32_t pieces;
};

// The most products that one launch can add up, or compute side by side.
inline constexpr int kMaxTerms = 4;

// Where `silu(gate) * up` goes: [M, N] in e4m3, with column-major scales for 1x128 blocks.
struct SwigluOutput {
  void* values;
  float* scales;
  bool power_of_two;
};

// Gate and up, as [choices, 2, columns]. Those of an invalid choice are never touched.
struct ExpertProducts {
  __nv_bfloat16* values;
  const int32_t* choice_of_row;
  int32_t columns;

  __host__ __device__ uint64_t OffsetOf(uint32_t choice) const {
    return uint64_t{choice} * (2u * columns);
  }
};

// Which of `count` experts each choice takes. One outside that range is skipped.
struct Routing {
  const int32_t* experts;
  int32_t count;
  int32_t choices_per_row;  // This many consecutive choices share a row of lhs.
};

// Each choice has a weight, and gets a term of that weight's gradient for each block of N.
struct RoutingWeights {
  const float* values;
  float* gradients;
};

// What the softmax of each row of logits needs. The logits are the product, soft-capped.
struct SoftmaxOutput {
  const int32_t* labels;  // Each is under `classes`.
  float *maxima, *sums;   // Column-major [M, blocks of N]. A sum is of exp(logit - its maximum).
  float* label_logits;    // A negative label gets zero.
  int32_t classes;        // Columns from here on are padding, which must not fill a block.
  float softcap;          // Zero stands for none.
};

}  // namespace jaxbf16::gemm
