// One warpgroup's product over a job's K, promoted to float32 after every 128 elements.
//
// The tensor core sums one step of columns into `part`. While this warpgroup scales that into its
// sums, the tensor core works for the other. Promoting takes nearly as long as multiplying, so each
// instruction between a wait and the next wgmma counts.
#pragma once

#include "kernels/sm90_gemm/promotion.cuh"

namespace jaxbf16::gemm {

template <typename C>
using Sums = float[C::kColumns / 2];

// Each lane arrives for the scales that it has read, and then one for its warp's wgmmas.
template <typename C>
__device__ uint32_t ArrivalsToEmpty(bool paired) {
  return 4 * C::kWarpgroups * (kWarp + 1 + paired);
}

template <typename C>
class MainLoop {
 public:
  __device__ MainLoop(Shared<C>& shared, int warpgroup, bool paired)
      : shared_(shared), warpgroup_(warpgroup) {
    static_assert(sizeof(shared.stages[0]) == C::kStageBytes, "descriptors step through the ring");
    right_ = InUnits(SharedAddress(shared.stages[0].right));
    left_ = right_ - (C::kRows - warpgroup * kSlab) * kBlock / kUnit;
    first_slot_ = Promotion<C>::Locate(shared);
    // In a pair, both blocks fill each one's stage, so a lane of each warp tells each of them.
    releases_ = Kept(Lane() <= paired);
    empty_ = Kept(InBlock(SharedAddress(shared.empty), paired ? Lane() % 2 : blockIdx.x));
    // A zero that the compiler cannot see. Told that a wgmma ignores `part`, it would give it fresh
    // registers, and then spill.
    never_ = Uniform(gridDim.z - 1);
  }

  __device__ void Run(int k_blocks, Sums<C>& sums) {
    Await(shared_.full[at_.stage], at_.parity);
    Part part;
    Promotion<C> promotion(first_slot_);
    RunStage<true>(k_blocks > 1, part, promotion, sums);
#pragma unroll 1
    for (int rest = k_blocks - 1; rest > 0; --rest) {
      RunStage<false>(rest > 1, part, promotion, sums);
    }
  }

 private:
  using Part = float[C::kStep / 2];

  // From the step at column kFrom on.
  template <bool kFirst, int kFrom = 0>
  __device__ __forceinline__ void RunStage(bool more, Part& part, Promotion<C>& promotion,
                                           Sums<C>& sums) {
    // The second step gives way where they do not divide. In the last, ptxas would serialize.
    constexpr int kWidth = kFrom == C::kStep ? (C::kColumns - 1) % C::kStep + 1 : C::kStep;
    constexpr bool kLast = kFrom + kWidth == C::kColumns;
    if constexpr (kFrom == 0) promotion.Read(at_.scales * sizeof(shared_.scales[0]));

    // Left alone, the warpgroups can fall into step, and then both promote at once. So
    // warpgroup 0's second step follows 1's first, and 1's second follows that.
    constexpr bool kTakesTurns = C::kColumns == 2 * C::kStep;
    static_assert(!kTakesTurns || C::kWarpgroups == 2);
    if (kTakesTurns && kLast) AwaitTurn(warpgroup_);
    Multiply<kFrom, kWidth>(part, promotion, kFirst && kFrom == 0 ? 0 : never_);
    if (kTakesTurns) GiveTurnIf(kLast != warpgroup_, 1 - warpgroup_);

    bool next_is_late = false;
    if constexpr (kLast) {
      next_is_late = FinishStage(more);
    } else {
      WgmmaWait();
    }
    Pin<C::kStep / 2>(part);  // All of it, or a narrower step would get registers of its own.
    promotion.template Promote<kFrom, kWidth, kFirst>(part, sums + kFrom / 2);
    Pin<kWidth / 2>(sums + kFrom / 2);
    if (next_is_late) Await(shared_.full[at_.stage], at_.parity);
    if constexpr (!kLast) RunStage<kFirst, kFrom + kWidth>(more, part, promotion, sums);
  }

  // Starts one step of the stage. `add` is zero.
  template <int kFrom, int kWidth>
  __device__ __forceinline__ void Multiply(Part& part, Promotion<C>& promotion, uint32_t add) {
    constexpr int kDepth = kBlock / kWgmmasPerStep;
    WgmmaFence();
    promotion.template Among<kFrom, kWidth>(0, add);
#pragma unroll
    for (int i = 0; i < kWgmmasPerStep; ++i) {
      Wgmma<C::kLeft, C::kRight>(Width<kWidth>{}, part, Descriptor(left_ + i * kDepth / kUnit),
                                 Descriptor(right_ + (kFrom * kBlock + i * kDepth) / kUnit),
                                 i == 0 ? add : 1);
      promotion.template Among<kFrom, kWidth>(i + 1, add);
    }
    WgmmaCommit();
  }

  // Hands the stage back, and gives whether the next one has yet to be waited for. That wait hides
  // best behind the last wgmma. But it keeps the stage, which costs more where memory is the limit.
  __device__ __forceinline__ bool FinishStage(bool more) {
    const uint32_t empty = empty_ + at_.stage * sizeof(uint64_t);
    ptx::mbarrier_arrive(&shared_.empty[at_.stage]);
    Advance();
    uint64_t& full = shared_.full[at_.stage];
    const bool late = C::kReleasesFirst && !ptx::mbarrier_test_wait_parity(&full, at_.parity);
    if (!C::kReleasesFirst && more) Await(full, at_.parity);
    WgmmaWait();
    ArriveIf(releases_, empty);
    return more && late;
  }

  __device__ void Advance() {
    at_.Advance();
    const int jump = (at_.stage ? 1 : 1 - C::kStages) * (C::kStageBytes / kUnit);
    left_ += jump, right_ += jump;
  }

  Shared<C>& shared_;
  const int warpgroup_;
  Position<C> at_;
  uint32_t left_, right_;  // The stage's operands, for descriptors.
  FirstSlot first_slot_;
  uint32_t empty_, never_;
  bool releases_;
};

}  // namespace jaxbf16::gemm
