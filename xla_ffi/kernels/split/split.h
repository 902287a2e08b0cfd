// The host's entry point to the kernel of `split`, which copies one of the equal parts of each row
// into a dense result.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace jaxbf16::split {

inline constexpr int kVectorBytes = sizeof(uint4);

struct Problem {
  const uint8_t* x;
  uint8_t* out;          // It must be aligned to kVectorBytes.
  const int32_t* ranks;  // Each run of `rows_per_rank` rows has its own rank, which picks the part.
  uint64_t rows, rows_per_rank;
  uint64_t width;  // This is the length of one part, in bytes.
  int32_t nranks;
};

cudaError_t Launch(const Problem& problem, cudaStream_t stream);

}  // namespace jaxbf16::split
