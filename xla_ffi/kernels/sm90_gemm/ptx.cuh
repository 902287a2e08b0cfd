// The instructions that cuda::ptx lacks, and short names for some that it has.
#pragma once

#include <cstdint>
#include <cuda/ptx>

namespace jaxbf16::gemm {

namespace ptx = cuda::ptx;

inline constexpr uint32_t kWarp = 32;
inline constexpr uint32_t kWarpgroup = 4 * kWarp;

// Threads and their registers.

__device__ inline uint32_t Lane() { return threadIdx.x % kWarp; }

// True in one thread of the warp, in a way that tells the compiler so.
__device__ inline bool ElectOne() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// Tells the compiler that all lanes have the same value.
__device__ inline uint32_t Uniform(uint32_t value) { return __shfl_sync(~0u, value, 0); }

// Hides how a value came about, so that the compiler keeps it and does not compute it again.
__device__ inline uint32_t Kept(uint32_t value) { return __shfl_xor_sync(~0u, value, 0); }

// The opposite: what follows from this is computed again, and holds no register meanwhile.
__device__ inline uint32_t FreshIndexInWarpgroup() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index % kWarpgroup;
}

template <int kRegisters>
__device__ void GiveUpRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ void TakeRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// What a tf32 wgmma drops of x: it cuts off the last 13 bits.
__device__ inline float BeyondTf32(float x) {
  return x - __uint_as_float(__float_as_uint(x) & 0xffffe000);
}

// Shared memory.

__device__ inline uint32_t SharedAddress(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

template <typename T>
__device__ const T& InShared(uint32_t address) {
  return *static_cast<const T*>(__cvta_shared_to_generic(address));
}

// The same place in the shared memory of another block of the cluster.
__device__ inline uint32_t InBlock(uint32_t address, uint32_t rank) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// The 128-byte swizzle: the offset of a 16-byte piece, in rows of eight such pieces.
__device__ inline uint32_t Swizzled(uint32_t row, uint32_t piece) {
  return row * 128 + (piece ^ row % 8) * 16;
}

// Four 8x8 matrices of 16-bit elements. Each lane names one row of one of them.
template <bool kTransposed>
__device__ void StoreMatrices(uint32_t row_address, const uint32_t (&from)[4]) {
  if constexpr (kTransposed) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(row_address), "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(row_address), "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
                 : "memory");
  }
}

// Writes to another block's shared memory, and counts the bytes on a barrier there.
__device__ inline void Send(uint32_t cluster_address, float4 value, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
      " [%0], {%1, %2, %3, %4}, [%5];"
      :
      : "r"(cluster_address), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(barrier)
      : "memory");
}

// Global memory.

__device__ inline void CopyAsync(float* to_shared, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(SharedAddress(to_shared)), "l"(from)
               : "memory");
}

__device__ inline void AwaitCopies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

__device__ inline void PrefetchLine(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ inline void PrefetchBox(const void* map, const int32_t (&at)[3]) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global.tile [%0, {%1, %2, %3}];"
               :
               : "l"(map), "r"(at[0]), "r"(at[1]), "r"(at[2]));
}

__device__ inline void PrefetchTensorMap(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

// Barriers. Of the numbered ones, 0 is the block's, and each warpgroup has two.

__device__ inline void SyncWarpgroup(int warpgroup) {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + warpgroup), "n"(kWarpgroup) : "memory");
}

__device__ inline void AwaitTurn(int warpgroup) {
  asm volatile("bar.sync %0, %1;" ::"r"(3 + warpgroup), "n"(2 * kWarpgroup) : "memory");
}

// Conditions are predicates here, for a branch among wgmmas would make the compiler serialize them.
__device__ inline void GiveTurnIf(bool condition, int warpgroup) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p bar.arrive %1, %2; }"
               :
               : "r"(uint32_t{condition}), "r"(3 + warpgroup), "n"(2 * kWarpgroup)
               : "memory");
}

// cuda::ptx offers this at cluster scope only, which costs a fence that a reader does not need.
__device__ inline void ArriveIf(bool condition, uint32_t cluster_address) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%1]; }"
      :
      : "r"(uint32_t{condition}), "r"(cluster_address)
      : "memory");
}

__device__ inline void ArriveExpecting(uint64_t& barrier, uint32_t bytes) {
  ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &barrier,
                                 bytes);
}

__device__ inline void Await(uint64_t& barrier, uint32_t parity) {
  while (!ptx::mbarrier_try_wait_parity(&barrier, parity)) {
  }
}

}  // namespace jaxbf16::gemm
