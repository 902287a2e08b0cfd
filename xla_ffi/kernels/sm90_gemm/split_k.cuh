// Adds the parts of a split K. The blocks of a cluster send theirs to the last of them.
#pragma once

#include "kernels/sm90_gemm/mainloop.cuh"

namespace jaxbf16::gemm {

__device__ inline bool IsLastOfCluster() { return blockIdx.x == gridDim.x - 1; }

// Gives whether this block now has the whole sums. A cluster does this once: parts arrive in the
// panels, and nothing would tell a sender when those are free again.
template <typename C>
__device__ bool AddParts(Shared<C>& shared, int warpgroup, Sums<C>& sums) {
  constexpr uint32_t kVectors = C::kColumns / 8, kStride = kWarpgroup * sizeof(float4);
  constexpr uint32_t kPartBytes = kVectors * kStride;
  const uint32_t thread = FreshIndexInWarpgroup(), senders = gridDim.x - 1;
  const uint32_t inbox = SharedAddress(shared.panels[warpgroup]) + thread * sizeof(float4);
  uint64_t& arrived = shared.parts_arrived[warpgroup];

  ptx::barrier_cluster_wait();
  if (!IsLastOfCluster()) {
    const uint32_t to = InBlock(inbox + blockIdx.x * kPartBytes, senders);
    const uint32_t barrier = InBlock(SharedAddress(&arrived), senders);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      // The compiler cannot drop `+ 0`, which changes -0. So it sends copies, and the sums
      // themselves may stay in any registers.
      const float* four = sums + 4 * i;
      Send(to + i * kStride, {four[0] + 0, four[1] + 0, four[2] + 0, four[3] + 0}, barrier);
    }
    return false;
  }

  if (thread == 0) ArriveExpecting(arrived, senders * kPartBytes);
  while (!ptx::mbarrier_try_wait_parity(ptx::sem_acquire, ptx::scope_cluster, &arrived, 0u)) {
  }
  // Always in this order, so that every run gives the same bits.
#pragma unroll 1
  for (uint32_t sender = 0; sender < senders; ++sender) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const float4 part = InShared<float4>(inbox + sender * kPartBytes + i * kStride);
      float* four = sums + 4 * i;
      four[0] += part.x, four[1] += part.y, four[2] += part.z, four[3] += part.w;
    }
  }
  SyncWarpgroup(warpgroup);  // The epilogue writes over the parts.
  return true;
}

}  // namespace jaxbf16::gemm
