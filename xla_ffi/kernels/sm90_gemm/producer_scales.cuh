// How a loader's lanes bring the scales of a stage. They need no alignment, so any rows will do.
#pragma once

#include "kernels/sm90_gemm/pipeline.cuh"

namespace jaxbf16::gemm {

// What a loader knows of its operand, apart from where the values are.
struct Side {
  const float* scales;
  int64_t batch_stride;
  int row_stride, k_stride;
  int row_shift;  // log2 of the rows that share a scale.
  int rows;
  bool late;  // The kernel before this one may still be writing the operand.

  // Rows past the edge read the last one's scale. Their results are dropped.
  __device__ uint32_t Offset(int row) const {
    return (min(row, rows - 1) >> row_shift) * row_stride;
  }
};

// As they are, by cp.async.
template <typename C, bool kLeft>
class CopiedScales {
 public:
  __device__ static void Prepare(Shared<C>&) {}

  // Each instruction for a stage takes a turn from a warp that is promoting, so these are kept.
  __device__ CopiedScales(const Side& side, int first) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      offsets_[i] = Kept(side.Offset(first + (i * kWarp + Lane()) * kSpacing));
    }
  }

  __device__ void Fetch(const float*, const Side&, int) {}

  __device__ void Deliver(const float* from, float* to, uint64_t& full) const {
    const int lane = Lane();
    const int place = kLeft ? PlaceOfRow(lane) : C::kColumnScales ? PlaceOfColumn(lane) : lane;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (lane < kScales) CopyAsync(to + i * kWarp + place, from + offsets_[i]);
    }
    ptx::cp_async_mbarrier_arrive_noinc(&full);
  }

 private:
  static constexpr int kSpacing = kLeft ? 1 : C::kColumnsPerScale;
  static constexpr int kScales = (kLeft ? C::kRows : C::kColumns) / kSpacing;
  static constexpr int kPerLane = CeilDiv(kScales, kWarp);
  uint32_t offsets_[kPerLane];
};

// As the right operand of a tf32 wgmma: each column has its scale, what tf32 drops of that, and two
// zeros. The operand is in 1x128 blocks.
template <typename C>
class WgmmaScales {
 public:
  __device__ static void Prepare(Shared<C>& shared) {
#pragma unroll 1
    for (auto& slot : shared.scales) {
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) *Column(slot.right, i) = {};
    }
  }

  __device__ WgmmaScales(const Side& side, int first) : first_(first) {}

  // Starts the loads, before the wait for room. `stages_left` counts this one.
  __device__ void Fetch(const float* from, const Side& side, int stages_left) {
    const int columns = side.rows - first_;
    from += first_;
    if (columns >= C::kColumns) {
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) scales_[i] = from[i * kWarp + Lane()];
    } else {
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        scales_[i] = int(i * kWarp + Lane()) < columns ? from[i * kWarp + Lane()] : 0;
      }
    }
    if (stages_left > kAhead && int(Lane() * kPerLane) < columns) {
      PrefetchLine(from + int64_t{kAhead} * side.k_stride + Lane() * kPerLane);
    }
  }

  __device__ void Deliver(const float*, float* to, uint64_t& full) const {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      *reinterpret_cast<float2*>(Column(to, i)) = {scales_[i], BeyondTf32(scales_[i])};
    }
    ptx::fence_proxy_async(ptx::space_shared);
    ptx::mbarrier_arrive(&full);
  }

 private:
  static constexpr int kPerLane = C::kColumns / kWarp;
  static constexpr int kAhead = 3;  // Stages. This warp waits for its loads, so they must hit L2.

  __device__ static float4* Column(float* slot, int i) {
    return reinterpret_cast<float4*>(slot) + i * kWarp + Lane();
  }

  int first_;
  float scales_[kPerLane];
};

template <typename C, bool kLeft>
using ScaleLoader =
    std::conditional_t<C::kScalesByWgmma && !kLeft, WgmmaScales<C>, CopiedScales<C, kLeft>>;

}  // namespace jaxbf16::gemm
