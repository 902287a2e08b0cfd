// Wrappers for the PTX instructions that cuda::ptx lacks, and short names for some that it has.
#pragma once

#include <cstdint>
#include <cuda/ptx>

namespace jaxbf16::gemm {

namespace ptx = cuda::ptx;

inline constexpr uint32_t kWarp = 32;
inline constexpr uint32_t kWarpgroup = 4 * kWarp;

// Threads and their registers.

__device__ inline uint32_t Lane() { return threadIdx.x % kWarp; }

// Returns true in one lane of the warp. Unlike a test of the lane, it lets the compiler know that.
__device__ inline bool ElectOne() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// Tells the compiler that all lanes have the same value.
__device__ inline uint32_t WarpUniform(uint32_t value) { return __shfl_sync(~0u, value, 0); }

// Hides where a value came from, so that the compiler holds it in a register and cannot
// rematerialize it.
__device__ inline uint32_t KeepInRegister(uint32_t value) { return __shfl_xor_sync(~0u, value, 0); }

// Reads the thread's index anew. The compiler cannot hoist what is derived from it, so those values
// hold no registers during the mainloop.
__device__ inline uint32_t RereadThreadInWarpgroup() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index % kWarpgroup;
}

template <int kRegisters>
__device__ void DeallocRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ void AllocRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Returns the part of x that a tf32 wgmma drops, when it truncates the last 13 bits.
__device__ inline float Tf32Residual(float x) {
  return x - __uint_as_float(__float_as_uint(x) & 0xffffe000);
}

// Shared memory.

__device__ inline uint32_t SmemAddress(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

template <typename T>
__device__ const T& SmemAt(uint32_t address) {
  return *static_cast<const T*>(__cvta_shared_to_generic(address));
}

// Maps an smem address to the same location in the cluster's CTA of the given rank.
__device__ inline uint32_t MapToCta(uint32_t address, uint32_t rank) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// Returns the offset of a 16-byte vector under the 128-byte swizzle. A row has eight such vectors.
__device__ inline uint32_t Swizzle128(uint32_t row, uint32_t vector) {
  return row * 128 + (vector ^ row % 8) * 16;
}

// Stores four 8x8 matrices of 16-bit elements. Each lane gives the address of one of their rows.
template <bool kTransposed>
__device__ void Stmatrix(uint32_t row_address, const uint32_t (&from)[4]) {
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

// The inverse of `Stmatrix<false>`.
__device__ inline void Ldmatrix(uint32_t row_address, uint32_t (&to)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row_address)
               : "memory");
}

// Writes to another CTA's smem, and counts the bytes on an mbarrier there.
__device__ inline void StoreAsync(uint32_t cluster_address, float4 value, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
      " [%0], {%1, %2, %3, %4}, [%5];"
      :
      : "r"(cluster_address), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(barrier)
      : "memory");
}

// Global memory.

__device__ inline void CpAsync(float* to_smem, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(SmemAddress(to_smem)), "l"(from)
               : "memory");
}

// Copies 16 bytes past L1. If `row` is negative, it reads nothing and writes zeros.
__device__ inline void CpAsyncVector(uint32_t to_smem, const void* from, int row) {
  asm volatile(
      "{ .reg .pred p; setp.lt.s32 p, %2, 0;"
      " cp.async.cg.shared.global.L2::256B [%0], [%1], 16, p; }"
      :
      : "r"(to_smem), "l"(from), "r"(row)
      : "memory");
}

__device__ inline void CpAsyncWaitAll() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A TMA load of what is read once. L2 evicts that first, and so keeps what other kernels need.
__device__ inline void StreamBox(void* to_smem, const void* map, const int32_t (&coords)[3],
                                 uint64_t& barrier) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
      " cp.async.bulk.tensor.3d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
      ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], policy; }"
      :
      : "r"(SmemAddress(to_smem)), "l"(map), "r"(coords[0]), "r"(coords[1]), "r"(coords[2]),
        "r"(SmemAddress(&barrier))
      : "memory");
}

__device__ inline void PrefetchLine(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Both the address and the size must be multiples of 16.
__device__ inline void PrefetchBytes(const void* address, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

__device__ inline void PrefetchBox(const void* map, const int32_t (&coords)[3]) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global.tile [%0, {%1, %2, %3}];"
               :
               : "l"(map), "r"(coords[0]), "r"(coords[1]), "r"(coords[2]));
}

// One long nanosleep could take anything up to twice its time.
__device__ inline void Pause(uint32_t cycles) {
  const uint32_t start = clock();
  while (static_cast<uint32_t>(clock()) - start < cycles) __nanosleep(100);
}

__device__ inline void PrefetchTensorMap(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

// Named barriers. Barrier 0 belongs to __syncthreads. Each consumer warpgroup has one to
// synchronize itself, and one that orders its wgmmas after the other warpgroup's.

__device__ inline void SyncWarpgroup(int warpgroup) {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + warpgroup), "n"(kWarpgroup) : "memory");
}

__device__ inline void OrderBarrierWait(int warpgroup) {
  asm volatile("bar.sync %0, %1;" ::"r"(3 + warpgroup), "n"(2 * kWarpgroup) : "memory");
}

// This is for kernels that do not order their wgmmas, for it takes one of those barriers.
__device__ inline void SyncConsumers() { OrderBarrierWait(0); }

// The condition is a predicate, because a branch between wgmmas makes ptxas serialize them.
__device__ inline void OrderBarrierArriveIf(bool condition, int warpgroup) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p bar.arrive %1, %2; }"
               :
               : "r"(uint32_t{condition}), "r"(3 + warpgroup), "n"(2 * kWarpgroup)
               : "memory");
}

// mbarriers.

// Arrives on an mbarrier in any CTA of the cluster. cuda::ptx offers this only at cluster scope,
// which costs a fence that a consumer does not need, since it has only read the stage.
__device__ inline void ClusterArriveIf(bool condition, uint32_t cluster_address) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%1]; }"
      :
      : "r"(uint32_t{condition}), "r"(cluster_address)
      : "memory");
}

__device__ inline void ArriveExpectTx(uint64_t& barrier, uint32_t bytes) {
  ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &barrier,
                                 bytes);
}

__device__ inline void WaitBarrier(uint64_t& barrier, uint32_t phase) {
  while (!ptx::mbarrier_try_wait_parity(&barrier, phase)) {
  }
}

}  // namespace jaxbf16::gemm
