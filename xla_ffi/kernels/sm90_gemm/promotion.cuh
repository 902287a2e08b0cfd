// Scales the tensor core's sums over 128 elements of K, and adds them up in float32.
//
// The two scales meet first: either alone could take a finite result out of range. The main loop
// calls `Read` for each stage, `Among` before and after each wgmma of a step, and then `Promote`.
#pragma once

#include "kernels/sm90_gemm/pipeline.cuh"
#include "kernels/sm90_gemm/wgmma.cuh"

namespace jaxbf16::gemm {

inline constexpr int kWgmmasPerStep = 4;

// Where a thread finds its scales, in the first of the ring's slots for them.
struct FirstSlot {
  uint32_t rows, columns;
};

template <typename C>
__device__ uint32_t RowScalesOfThread(Shared<C>& shared) {
  const uint32_t row = threadIdx.x / kWarp * 16 + Lane() / 4;
  return Kept(SharedAddress(shared.scales[0].left + PlaceOfRow(row)));
}

// Each thread multiplies the scales of its rows and columns.
template <typename C>
class ThreadPromotion {
 public:
  __device__ static FirstSlot Locate(Shared<C>& shared) {
    // threadIdx.z is zero. With an address that all lanes share, the compiler delays the load.
    const int column = C::kColumnScales ? PlaceOfColumn(Lane() % 4 * 2) : threadIdx.z;
    return {RowScalesOfThread(shared), Kept(SharedAddress(shared.scales[0].right + column))};
  }

  __device__ explicit ThreadPromotion(FirstSlot first) : first_(first) {}

  __device__ void Read(uint32_t offset) {
    static_assert(C::kColumnScales || C::kRightScales <= 4, "one load brings those of all tiles");
    columns_ = first_.columns + offset;
    rows_ = InShared<float2>(first_.rows + offset);
    if constexpr (!C::kColumnScales) tiles_ = InShared<float4>(columns_);
  }

  template <int kFrom, int kWidth>
  __device__ __forceinline__ void Among(int issued, uint32_t) {
    if (issued != 1) return;
#pragma unroll
    for (int i = 0; i < kEarly; ++i) early_[i] = InShared<float4>(columns_ + 4 * (kFrom + 16 * i));
  }

  template <int kFrom, int kWidth, bool kFirst>
  __device__ __forceinline__ void Promote(const float* part, float* to) {
#pragma unroll
    for (int i = 0; i < kWidth / 16; ++i) {
      const int column = kFrom + 16 * i;
      float4 four;
      if constexpr (C::kColumnScales) {
        four = i < kEarly ? early_[i] : InShared<float4>(columns_ + 4 * column);
      } else {
        const float tiles[] = {tiles_.x, tiles_.y, tiles_.z, tiles_.w};
        four.x = four.y = four.z = four.w = tiles[column / C::kColumnsPerScale];
      }
      const float rows[] = {rows_.x, rows_.y};
      const float columns[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int r = 0; r < 2; ++r) {
#pragma unroll
        for (int c = 0; c < 4; ++c) {
          const int j = 8 * i + c / 2 * 4 + 2 * r + c % 2;
          to[j] = kFirst ? part[j] * (rows[r] * columns[c])
                         : fmaf(part[j], rows[r] * columns[c], to[j]);
        }
      }
    }
  }

 private:
  // Shared memory is slow to answer while wgmmas read it, so these loads of four scales go ahead.
  static constexpr int kEarly = C::kColumnScales ? std::min(2, C::kStep / 16) : 0;

  FirstSlot first_;
  uint32_t columns_ = 0;
  float2 rows_ = {};
  float4 tiles_ = {}, early_[kEarly + 1] = {};
};

// The tensor core multiplies them, as an outer product in tf32. That takes it a quarter longer, but
// halves the threads' work, which is the limit with a scale for each column.
//
// A scale is the sum of two tf32 numbers, to 2^-21 of itself. Both halves of the wgmma's depth read
// the same two of a column, and meet one of the row's each.
template <typename C>
class WgmmaPromotion {
 public:
  __device__ static FirstSlot Locate(Shared<C>& shared) {
    return {RowScalesOfThread(shared), InUnits(SharedAddress(shared.scales[0].right))};
  }

  __device__ explicit WgmmaPromotion(FirstSlot first) : first_(first) {}

  __device__ void Read(uint32_t offset) {
    columns_ = first_.columns + offset / kUnit;
    const float2 rows = InShared<float2>(first_.rows + offset);
    rows_[0] = rows.x, rows_[1] = rows.y;
  }

  // It does best in front, except while the scales of the rows are on their way.
  template <int kFrom, int kWidth>
  __device__ __forceinline__ void Among(int issued, uint32_t add) {
    if (issued != (kFrom == 0 ? kWgmmasPerStep : 0)) return;
    if constexpr (kFrom == 0) {
      rows_[2] = BeyondTf32(rows_[0]), rows_[3] = BeyondTf32(rows_[1]);
      Pin<4>(rows_);
      WgmmaFence();
    }
    Wgmma(Width<kWidth>{}, products_, rows_, RepeatingDescriptor(columns_ + kFrom), add);
  }

  template <int kFrom, int kWidth, bool kFirst>
  __device__ __forceinline__ void Promote(const float* part, float* to) {
    Pin<C::kStep / 2>(products_);
#pragma unroll
    for (int j = 0; j < kWidth / 2; ++j) {
      to[j] = kFirst ? part[j] * products_[j] : fmaf(part[j], products_[j], to[j]);
    }
  }

 private:
  FirstSlot first_;
  uint32_t columns_;
  float rows_[4], products_[C::kStep / 2];
};

template <typename C>
using Promotion = std::conditional_t<C::kScalesByWgmma, WgmmaPromotion<C>, ThreadPromotion<C>>;

}  // namespace jaxbf16::gemm
