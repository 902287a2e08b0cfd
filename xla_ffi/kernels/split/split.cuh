// Copies one of the equal parts of each row into a dense result, 16 bytes for each store.
//
// Threads walk the result, whose vectors are always aligned. Their sources need not be.
#pragma once

#include <cstdint>

namespace jaxbf16::split {

inline constexpr int kVector = sizeof(uint4);

// Large blocks read and write memory in longer runs. Where rows are not whole vectors, though, one
// slow warp at a row's end would hold up a large block.
__host__ __device__ constexpr int ThreadsFor(size_t unit_size) {
  return unit_size == kVector ? 1024 : 256;
}

// Sizes are in bytes. Each run of `rows_per_rank` rows has its own rank.
struct Problem {
  const uint8_t* x;
  uint8_t* out;
  const int32_t* ranks;
  uint64_t rows, rows_per_rank, width;
  int32_t nranks;

  __device__ const uint8_t* Part(uint64_t row) const {
    const int32_t rank = __ldg(ranks + (rows_per_rank == rows ? 0 : row / rows_per_rank));
    return x + (row * nranks + min(max(rank, 0), nranks - 1)) * width;
  }
};

// Reads the two aligned vectors that hold the 16 bytes at `source`, and shifts those out.
__device__ inline uint4 LoadStraddling(const uint8_t* source) {
  const uint32_t skip = reinterpret_cast<uintptr_t>(source) % kVector;
  const auto* aligned = reinterpret_cast<const uint4*>(source - skip);
  const uint4 low = __ldg(aligned), high = __ldg(aligned + 1);
  uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = skip & 8 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = skip & 4 ? words[i + 1] : words[i];
  const auto word = [&](int i) { return __funnelshift_r(words[i], words[i + 1], skip * 8); };
  return {word(0), word(1), word(2), word(3)};
}

// For a vector that spans rows, or lies too near an end of x to read around.
template <typename Unit>
__device__ void CopyUnits(const Problem& p, uint64_t row, uint64_t column, uint8_t* target) {
  Unit units[kVector / sizeof(Unit)];
  const uint8_t* part = p.Part(row);
  int count = 0;
#pragma unroll
  for (Unit& unit : units) {
    if (column == p.width && ++row < p.rows) part = p.Part(row), column = 0;
    if (row < p.rows) unit = __ldg(reinterpret_cast<const Unit*>(part + column)), ++count;
    column += sizeof(Unit);
  }
#pragma unroll
  for (int i = 0; i < kVector / sizeof(Unit); ++i) {
    if (i < count) reinterpret_cast<Unit*>(target)[i] = units[i];
  }
}

// Unit is the widest type that divides the width and the address of x.
template <typename Unit>
__global__ void __launch_bounds__(ThreadsFor(sizeof(Unit))) Kernel(const Problem p) {
  const uint64_t at = (uint64_t{blockIdx.x} * blockDim.x + threadIdx.x) * kVector;
  const uint64_t row = at / p.width, column = at - row * p.width;
  if (row >= p.rows) return;

  cudaGridDependencySynchronize();  // The launch overlaps the end of the kernel before.
  const uint8_t* source = p.Part(row) + column;
  const uint8_t* end = p.x + p.rows * p.nranks * p.width;
  uint4& target = *reinterpret_cast<uint4*>(p.out + at);
  if constexpr (sizeof(Unit) == kVector) {
    target = __ldg(reinterpret_cast<const uint4*>(source));
  } else if (column + kVector <= p.width && source >= p.x + kVector &&
             source + 2 * kVector <= end) {
    target = LoadStraddling(source);
  } else {
    CopyUnits<Unit>(p, row, column, p.out + at);
  }
}

}  // namespace jaxbf16::split
