// How a producer warp's lanes load the scales of a stage.
//
// Unlike TMA, lanes need no alignment, so an operand may have any number of rows. For each stage,
// the producer calls `Fetch` before it waits on the empty barrier, and `Commit` after.
#pragma once

#include "kernels/sm90_gemm/pipeline.cuh"

namespace jaxbf16::gemm {

// What a producer knows of its operand, apart from the tensor maps. The strides are of the scales.
struct OperandParams {
  const float* scales;
  int64_t batch_stride;
  int row_stride, k_stride;
  int row_shift;  // This is log2 of the number of rows that share a scale.
  int rows;
  bool is_pending;  // The previous kernel may still be writing the operand.
  int k_blocks;     // Only the terms of a sum use this. It is zero for an unused term.

  // Rows past the edge read the last row's scale. Their results are dropped.
  __device__ uint32_t ScaleOffset(int row) const {
    return (min(row, rows - 1) >> row_shift) * row_stride;
  }
};

// Copies the scales unchanged, with cp.async.
template <typename C, bool kIsA>
class CpAsyncScaleLoader {
 public:
  __device__ static void InitSlots(SharedStorage<C>&) {}

  // Each instruction in the producer's loop takes an issue slot from a consumer that is promoting.
  // So the offsets are computed once for each tile, and stay in registers.
  __device__ CpAsyncScaleLoader(const OperandParams& operand, int first_row) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      offsets_[i] =
          KeepInRegister(operand.ScaleOffset(first_row + (i * kWarp + Lane()) * kRowStep));
    }
  }

  __device__ void Fetch(const float*, const OperandParams&, int) {}

  __device__ void Commit(const float* from, float* to, uint64_t& full) const {
    const int lane = Lane();
    const int index = kIsA ? RowScaleIndex(lane) : C::kColumnScales ? ColumnScaleIndex(lane) : lane;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (lane < kScales) CpAsync(to + i * kWarp + index, from + offsets_[i]);
    }
    ptx::cp_async_mbarrier_arrive_noinc(&full);
  }

 private:
  static constexpr int kRowsPerScale = kIsA ? 1 : C::kColumnsPerScale;
  static constexpr int kRowStep = C::kGated && !kIsA ? 0 : kRowsPerScale;
  static constexpr int kScales = (kIsA ? C::kTileM : C::kTileN) / kRowsPerScale;
  static constexpr int kPerLane = CeilDiv(kScales, kWarp);
  uint32_t offsets_[kPerLane];
};

// Lays out B's 1x128 scales as operand B of the tf32 wgmma in `WgmmaPromotion`. Each column of the
// tile gets four floats: its scale, the low bits that tf32 drops from that, and two zeros.
template <typename C>
class Tf32ScaleLoader {
 public:
  // The zeros never change, so they are written once.
  __device__ static void InitSlots(SharedStorage<C>& smem) {
#pragma unroll 1
    for (auto& slot : smem.scales) {
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) *Column(slot.b, i) = {};
    }
  }

  __device__ Tf32ScaleLoader(const OperandParams& operand, int first_row) : first_row_(first_row) {}

  // Starts the loads into registers. `k_blocks_left` includes this block.
  __device__ void Fetch(const float* from, const OperandParams& operand, int k_blocks_left) {
    const int columns = operand.rows - first_row_;
    from += first_row_;
    if (columns >= C::kTileN) {
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) scales_[i] = from[i * kWarp + Lane()];
    } else {
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        scales_[i] = int(i * kWarp + Lane()) < columns ? from[i * kWarp + Lane()] : 0;
      }
    }

    // This warp stalls until its loads return, so it makes sure that later ones will hit L2.
    if (k_blocks_left > kPrefetchBlocks && int(Lane() * kPerLane) < columns) {
      PrefetchLine(from + int64_t{kPrefetchBlocks} * operand.k_stride + Lane() * kPerLane);
    }
  }

  __device__ void Commit(const float*, float* to, uint64_t& full) const {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      *reinterpret_cast<float2*>(Column(to, i)) = {scales_[i], Tf32Residual(scales_[i])};
    }
    ptx::fence_proxy_async(ptx::space_shared);
    ptx::mbarrier_arrive(&full);
  }

 private:
  static constexpr int kPerLane = C::kTileN / kWarp;
  static constexpr int kPrefetchBlocks = 3;

  __device__ static float4* Column(float* slot, int i) {
    return reinterpret_cast<float4*>(slot) + i * kWarp + Lane();
  }

  int first_row_;
  float scales_[kPerLane];
};

template <typename C, bool kIsA>
using ScaleLoader =
    std::conditional_t<C::kScalesByWgmma && !kIsA, Tf32ScaleLoader<C>, CpAsyncScaleLoader<C, kIsA>>;

}  // namespace jaxbf16::gemm
