// The layout of shared memory (smem), and a warp's position in the producer-consumer pipeline.
//
// Producers wait on a stage's empty barrier, fill the stage, and arrive on its full barrier.
// Consumers do the reverse. The epilogue's subtiles pass to the store warps in the same way.
#pragma once

#include "kernels/sm90_gemm/config.cuh"

namespace jaxbf16::gemm {

template <typename C, bool = C::kGathers>
struct GatheredTile {};

template <typename C>
struct alignas(16) GatheredTile<C, true> {
  int tokens[C::kTileM];        // Each producer keeps those of its own rows here.
  int2 origins[C::kConsumers];  // The column and the row at which a consumer's tile starts.
  typename C::Functor::Shared of_functor;
};

template <typename C>
struct SharedStorage {
  // Each stage holds one block of K, as rows of 128 bytes with the 128-byte swizzle.
  struct {
    uint8_t a[C::kTileM * kBlock];
    uint8_t b[C::kTileN * kBlock];
  } stages[C::kStages];
  uint8_t subtiles[C::kConsumers][C::kSubtiles * kSubtileBytes];

  // Scales have one slot more than there are stages, because a consumer releases a stage before it
  // has read the last of that stage's scales.
  struct alignas(16) {
    float b[C::kScalesB];
    alignas(16) float a[C::kTileM];
  } scales[C::kStages + 1];

  // The mbarriers.
  uint64_t full[C::kStages], empty[C::kStages];
  uint64_t subtiles_full[C::kConsumers], subtiles_empty[C::kConsumers];
  uint64_t split_k_full[C::kConsumers];

  GatheredTile<C> gathered;
};

// The tf32 wgmma reads each scale twice. memcheck takes that for a range twice as long, so those
// kernels ask for all of smem to keep the range in bounds.
template <typename C>
inline constexpr int kSmemBytes = C::kScalesByWgmma ? kMaxSmemBytes : sizeof(SharedStorage<C>);

// Scales are permuted within a slot to match wgmma's accumulator layout. One load then gives a
// thread the scales of both its rows, or of four of its columns.
__device__ inline int RowScaleIndex(uint32_t r) { return r / 16 * 16 + r % 8 * 2 + r / 8 % 2; }
__device__ inline int ColumnScaleIndex(uint32_t c) {
  return c / 16 * 16 + c % 8 / 2 * 4 + c / 8 % 2 * 2 + c % 2;
}

template <typename C>
struct PipelineState {
  uint32_t stage = 0, phase = 0, scale_slot = 0;

  __device__ void Advance() {
    if (++stage == C::kStages) stage = 0, phase ^= 1;
    if (++scale_slot == C::kStages + 1) scale_slot = 0;
  }

  // The steps must be at most kStages.
  __device__ void Advance(uint32_t steps) {
    if ((stage += steps) >= C::kStages) stage -= C::kStages, phase ^= 1;
    if ((scale_slot += steps) >= C::kStages + 1) scale_slot -= C::kStages + 1;
  }
};

}  // namespace jaxbf16::gemm
