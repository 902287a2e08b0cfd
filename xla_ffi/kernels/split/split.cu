// The kernel of `split`. Each thread writes one 16-byte vector of the result.
//
// Those vectors are always aligned, but their sources in x need not be.
#include "kernels/common/blocks.h"
#include "kernels/split/split.h"

namespace jaxbf16::split {
namespace {

// Large CTAs read and write memory in longer runs. But where rows are not whole vectors, one slow
// warp at the end of a row would hold up a large CTA.
__host__ __device__ constexpr int ThreadsFor(size_t unit_size) {
  return unit_size == kVectorBytes ? 1024 : 256;
}

// Returns the start of the part to copy from a row. A rank that is out of range is clamped.
__device__ inline const uint8_t* PartOf(const Problem& p, uint64_t row) {
  const int32_t rank = __ldg(p.ranks + (p.rows_per_rank == p.rows ? 0 : row / p.rows_per_rank));
  return p.x + (row * p.nranks + min(max(rank, 0), p.nranks - 1)) * p.width;
}

// Reads the two aligned vectors that hold the 16 bytes at `source`, and shifts those out.
__device__ inline uint4 LoadStraddling(const uint8_t* source) {
  const uint32_t skip = reinterpret_cast<uintptr_t>(source) % kVectorBytes;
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

// Copies a vector one Unit at a time. This serves a vector that spans rows, or that lies too near
// an end of x for `LoadStraddling` to stay in bounds.
template <typename Unit>
__device__ void CopyUnits(const Problem& p, uint64_t row, uint64_t column, uint8_t* target) {
  Unit units[kVectorBytes / sizeof(Unit)];
  const uint8_t* part = PartOf(p, row);
  int count = 0;
#pragma unroll
  for (Unit& unit : units) {
    if (column == p.width && ++row < p.rows) part = PartOf(p, row), column = 0;
    if (row < p.rows) unit = __ldg(reinterpret_cast<const Unit*>(part + column)), ++count;
    column += sizeof(Unit);
  }
#pragma unroll
  for (int i = 0; i < kVectorBytes / sizeof(Unit); ++i) {
    if (i < count) reinterpret_cast<Unit*>(target)[i] = units[i];
  }
}

// Unit is the widest type that divides the width and the address of x.
template <typename Unit>
__global__ void __launch_bounds__(ThreadsFor(sizeof(Unit))) SplitKernel(const Problem p) {
  const uint64_t at = (uint64_t{blockIdx.x} * blockDim.x + threadIdx.x) * kVectorBytes;
  const uint64_t row = at / p.width, column = at - row * p.width;
  if (row >= p.rows) return;

  // This is a programmatic dependent launch, so no load may come before this wait.
  cudaGridDependencySynchronize();
  const uint8_t* source = PartOf(p, row) + column;
  const uint8_t* end = p.x + p.rows * p.nranks * p.width;
  uint4& target = *reinterpret_cast<uint4*>(p.out + at);
  if constexpr (sizeof(Unit) == kVectorBytes) {
    target = __ldg(reinterpret_cast<const uint4*>(source));
  } else if (column + kVectorBytes <= p.width && source >= p.x + kVectorBytes &&
             source + 2 * kVectorBytes <= end) {
    target = LoadStraddling(source);
  } else {
    CopyUnits<Unit>(p, row, column, p.out + at);
  }
}

template <typename Unit>
cudaError_t LaunchFor(const Problem& problem, cudaStream_t stream) {
  constexpr int kThreads = ThreadsFor(sizeof(Unit));
  cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = true;
  const dim3 grid(CeilDiv(problem.rows * problem.width, kThreads * kVectorBytes));
  const cudaLaunchConfig_t config{grid, dim3(kThreads), 0, stream, &overlap, 1};
  return cudaLaunchKernelEx(&config, SplitKernel<Unit>, problem);
}

}  // namespace

cudaError_t Launch(const Problem& problem, cudaStream_t stream) {
  const uint64_t bits = reinterpret_cast<uintptr_t>(problem.x) | problem.width;
  if (bits % 16 == 0) return LaunchFor<uint4>(problem, stream);
  if (bits % 8 == 0) return LaunchFor<uint64_t>(problem, stream);
  if (bits % 4 == 0) return LaunchFor<uint32_t>(problem, stream);
  if (bits % 2 == 0) return LaunchFor<uint16_t>(problem, stream);
  return LaunchFor<uint8_t>(problem, stream);
}

}  // namespace jaxbf16::split
