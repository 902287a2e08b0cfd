// The reduction of split-K. The CTAs of a cluster send their accumulators to the last of them,
// through distributed shared memory.
#pragma once

#include "kernels/sm90_gemm/mainloop.cuh"

namespace jaxbf16::gemm {

__device__ inline bool IsLastCtaOfCluster() { return blockIdx.x == gridDim.x - 1; }

// Returns whether this CTA now holds the total. A cluster can do this only once: the accumulators
// arrive in the epilogue's subtiles, and nothing tells a sender when those are free again.
template <typename C>
__device__ bool ReduceSplitK(SharedStorage<C>& smem, int warpgroup, Accumulators<C>& acc) {
  constexpr uint32_t kVectors = C::kTileN / 8, kStride = kWarpgroup * sizeof(float4);
  constexpr uint32_t kBytesPerSender = kVectors * kStride;
  const uint32_t thread = RereadThreadInWarpgroup(), senders = gridDim.x - 1;
  const uint32_t buffer = SmemAddress(smem.subtiles[warpgroup]) + thread * sizeof(float4);
  uint64_t& full = smem.split_k_full[warpgroup];

  // Once every CTA has initialized its mbarriers, all but the last send, and are done.
  ptx::barrier_cluster_wait();
  if (!IsLastCtaOfCluster()) {
    const uint32_t to = MapToCta(buffer + blockIdx.x * kBytesPerSender, senders);
    const uint32_t barrier = MapToCta(SmemAddress(&full), senders);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      // A vector store needs adjacent registers. `+ 0` changes -0, so the compiler cannot drop it:
      // it stores copies, and the accumulators themselves may stay in any registers.
      const float* four = acc + 4 * i;
      StoreAsync(to + i * kStride, {four[0] + 0, four[1] + 0, four[2] + 0, four[3] + 0}, barrier);
    }
    return false;
  }

  // The last CTA waits for all the bytes. It adds them in rank order, so every run gives the same
  // bits.
  if (thread == 0) ArriveExpectTx(full, senders * kBytesPerSender);
  while (!ptx::mbarrier_try_wait_parity(ptx::sem_acquire, ptx::scope_cluster, &full, 0u)) {
  }
#pragma unroll 1
  for (uint32_t sender = 0; sender < senders; ++sender) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const float4 sent = SmemAt<float4>(buffer + sender * kBytesPerSender + i * kStride);
      float* four = acc + 4 * i;
      four[0] += sent.x, four[1] += sent.y, four[2] += sent.z, four[3] += sent.w;
    }
  }
  SyncWarpgroup(warpgroup);  // The epilogue is about to overwrite the buffer.
  return true;
}

}  // namespace jaxbf16::gemm
