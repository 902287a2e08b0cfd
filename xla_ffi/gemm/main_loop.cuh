// One warpgroup's product over a job's K, promoted to float32 after every 128 elements.
//
// The tensor core sums one step of columns into `part`. While this warpgroup scales that into its
// sums, the tensor core works for the other. Promoting takes nearly as long as multiplying, so each
// instruction between a wait and the next wgmma counts.
#pragma once

#include "ring.cuh"
#include "wgmma.cuh"

namespace jaxbf16::gemm {

template <typename C>
using Sums = float[C::kColumns / 2];

template <typename C>
class MainLoop {
 public:
  __device__ MainLoop(Shared<C>& shared, int warpgroup, bool paired)
      : shared_(shared), warpgroup_(warpgroup) {
    const uint32_t lane = threadIdx.x % kWarp, row = threadIdx.x / kWarp * 16 + lane / 4;
    right_ = InUnits(SharedAddress(shared.stages[0].right));
    left_ = right_ - (C::kRows - warpgroup * kSlab) * kBlock / kUnit;
    row_scales_ = Kept(SharedAddress(shared.scales[0].left + PlaceOfRow(row)));
    // threadIdx.z is zero. With an address that all lanes share, the compiler delays the load.
    const int column = C::kColumnScales ? PlaceOfColumn(lane % 4 * 2) : threadIdx.z;
    column_scales_ = Kept(SharedAddress(shared.scales[0].right + column));
    // In a pair, both blocks fill each one's stage, so a lane of each warp tells each of them.
    releases_ = Kept(lane <= paired);
    empty_ = Kept(InBlock(SharedAddress(shared.empty), paired ? lane % 2 : blockIdx.x));
    // A zero that the compiler cannot see. Told that a wgmma ignores `part`, it would give it fresh
    // registers, and then spill.
    never_ = Uniform(gridDim.z - 1);
  }

  __device__ void Run(int k_blocks, Sums<C>& sums) {
    Await(shared_.full[at_.stage], at_.parity);
    Part part;
    RunStage<true>(k_blocks > 1, part, sums);
#pragma unroll 1
    for (int rest = k_blocks - 1; rest > 0; --rest) RunStage<false>(rest > 1, part, sums);
  }

 private:
  static constexpr int kStep = C::kColumns == 256 ? 128 : C::kColumns;  // What the registers hold.
  static constexpr int kSteps = C::kColumns / kStep;
  static constexpr int kDepth = 32;  // The K of one wgmma.
  // Shared memory is slow to answer while wgmmas read it, so these loads of four scales go ahead.
  static constexpr int kEarly = C::kColumnScales ? std::min(2, kStep / 16) : 0;
  using Part = float[kStep / 2];

  struct Scales {
    uint32_t columns;  // Their address.
    float2 rows;
    float4 tiles;
    float4 early[kEarly + 1];
  };

  template <bool kFirst>
  __device__ __forceinline__ void RunStage(bool more, Part& part, Sums<C>& sums) {
    Scales scales = ReadScales();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      // Left alone, the warpgroups can fall into step, and then both promote at once. So
      // warpgroup 0's second step follows 1's first, and 1's second follows that.
      constexpr bool kTakesTurns = kSteps == 2;
      if (kTakesTurns && step == 1) AwaitTurn(warpgroup_);
      Multiply(step, part, kFirst && step == 0 ? 0 : never_, scales);
      if (kTakesTurns) GiveTurnIf(step != warpgroup_, 1 - warpgroup_);
      bool next_is_late = false;
      if (step < kSteps - 1) {
        WgmmaWait();
      } else {
        next_is_late = FinishStage(more);
      }
      Promote<kFirst>(step, part, scales, sums);
      if (next_is_late) Await(shared_.full[at_.stage], at_.parity);
    }
  }

  __device__ Scales ReadScales() const {
    const uint32_t slot = at_.scales * sizeof(shared_.scales[0]);
    Scales scales{column_scales_ + slot, InShared<float2>(row_scales_ + slot)};
    if constexpr (!C::kColumnScales) scales.tiles = InShared<float4>(scales.columns);
    return scales;
  }

  // Starts one step of the stage. `add` is zero.
  __device__ __forceinline__ void Multiply(int step, Part& part, uint32_t add, Scales& scales) {
    WgmmaFence();
#pragma unroll
    for (int k = 0; k < kBlock; k += kDepth) {
      Wgmma<C::kLeft, C::kRight>(part, Descriptor(left_ + k / kUnit),
                                 Descriptor(right_ + (step * kStep * kBlock + k) / kUnit),
                                 k == 0 ? add : 1);
      if (k == 0) {
#pragma unroll
        for (int i = 0; i < kEarly; ++i)
          scales.early[i] = InShared<float4>(scales.columns + 4 * (step * kStep + 16 * i));
      }
    }
    WgmmaCommit();
  }

  // Hands the stage back, and gives whether the next one has yet to be waited for. That wait hides
  // best behind the last wgmma. But it keeps the stage, which costs more where memory is the limit.
  __device__ __forceinline__ bool FinishStage(bool more) {
    const uint32_t empty = empty_ + at_.stage * sizeof(uint64_t);
    Advance();
    uint64_t& full = shared_.full[at_.stage];
    const bool late = C::kReleasesFirst && !ptx::mbarrier_test_wait_parity(&full, at_.parity);
    if (!C::kReleasesFirst && more) Await(full, at_.parity);
    __syncwarp();  // The lane that arrives speaks for the scales that all have read.
    WgmmaWait();
    ArriveIf(releases_, empty);
    return more && late;
  }

  // The two scales meet first: either alone could take a finite result out of range.
  template <bool kFirst>
  __device__ __forceinline__ void Promote(int step, Part& part, const Scales& scales,
                                          Sums<C>& sums) {
    float* to = sums + step * kStep / 2;
    Pin<kStep / 2>(part);
#pragma unroll
    for (int i = 0; i < kStep / 16; ++i) {
      const int column = step * kStep + 16 * i;
      float4 four;
      if constexpr (C::kColumnScales) {
        four = i < kEarly ? scales.early[i] : InShared<float4>(scales.columns + 4 * column);
      } else {
        four.x = four.y = four.z = four.w = (&scales.tiles.x)[column / C::kColumnsPerScale];
      }
      const float rows[] = {scales.rows.x, scales.rows.y};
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
    Pin<kStep / 2>(to);
  }

  __device__ void Advance() {
    at_.Advance();
    const int jump = (at_.stage ? 1 : 1 - C::kStages) * (C::kStageBytes / kUnit);
    left_ += jump, right_ += jump;
  }

  Shared<C>& shared_;
  const int warpgroup_;
  Position<C> at_;
  uint32_t left_, right_;                // The stage's operands, for descriptors.
  uint32_t row_scales_, column_scales_;  // This thread's, among the first stage's.
  uint32_t empty_, never_;
  bool releases_;
};

}  // namespace jaxbf16::gemm
