// Takes the sums to the result, through the panels, in as many rounds as those need.
#pragma once

#include <cuda.h>

#include "kernels/sm90_gemm/epilogue_fusion.cuh"
#include "kernels/sm90_gemm/epilogue_subtile.cuh"
#include "kernels/sm90_gemm/mainloop.cuh"

namespace jaxbf16::gemm {

struct Destination {
  Result result;
  int m, n;
  Exit exit;
  bool transposed;

  template <typename C>
  __device__ bool in_floats() const {
    return !C::kPlain && (result.type == Type::kF32 || exit == Exit::kThreads);
  }

  // Only b's rows fill a tile that is narrower than a square.
  template <typename C>
  __device__ bool is_transposed() const {
    return C::kColumns < kSlab || (!C::kPlain && transposed);
  }

  template <typename C>
  __device__ int panels_per_round() const {
    return in_floats<C>() ? C::kPanels / 2 * 2 : C::kPanels;
  }

  // Nothing overlaps a block's last tile. If that is one panel, threads store it the sooner.
  template <typename C>
  __device__ bool skips_copy(const Job& job) const {
    return C::kCanSkipCopy && job.is_last && !in_floats<C>();
  }
};

// The thread that hands a warpgroup's panels to the copy engine, and waits in its stead.
template <typename C, typename Scheduler>
__device__ void Store(Shared<C>& shared, const Scheduler& scheduler, const CUtensorMap& map,
                      const Destination& to, int warpgroup) {
  const int panels = Squares<C>::kCount << to.in_floats<C>();
  const int per_round = to.panels_per_round<C>();
  const bool adds = !C::kPlain && to.exit == Exit::kCopyAdd;
  uint32_t parity = 0;
  scheduler.ForEachJob([&](const Job& job) {
    if (to.skips_copy<C>(job)) return;
    const Tile tile = scheduler.Locate(job);
    const auto for_panels = [&](int first, int count, auto visit) {
#pragma unroll 1
      for (int i = 0; i < count; ++i) {
        const int2 corner = Squares<C>::Corner(tile, warpgroup, first + i, to.in_floats<C>(),
                                               to.is_transposed<C>());
        const int32_t at[] = {corner.x, corner.y, tile.batch};
        visit(at, shared.panels[warpgroup] + i * kPanelBytes);
      }
    };
    if (adds) for_panels(0, panels, [&](auto& at, auto) { PrefetchBox(&map, at); });

#pragma unroll 1
    for (int first = 0; first < panels; first += per_round, parity ^= 1) {
      Await(shared.panels_full[warpgroup], parity);
      for_panels(first, min(per_round, panels - first), [&](auto& at, const uint8_t* from) {
        if (adds) {
          ptx::cp_reduce_async_bulk_tensor(ptx::space_global, ptx::space_shared, ptx::op_add, &map,
                                           at, from);
        } else {
          ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, &map, at, from);
        }
        ptx::cp_async_bulk_commit_group();
        // The copy engine works in order. One panel at a time lets the next tile's loads through.
        if (!job.is_last) ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
      });
      ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
      ptx::mbarrier_arrive(&shared.panels_empty[warpgroup]);
    }
  });
}

template <typename Use>
__device__ void WithConstant(bool flag, Use use) {
  flag ? use(std::true_type{}) : use(std::false_type{});
}

// One warpgroup's part.
template <typename C>
class Epilogue {
 public:
  __device__ Epilogue(Shared<C>& shared, const Destination& to, int warpgroup)
      : shared_(shared), panels_(shared.panels[warpgroup]), to_(to), warpgroup_(warpgroup) {}

  // Overwrites `sums`. `locate()` gives their tile.
  template <typename Locate>
  __device__ void Run(const Job& job, Sums<C>& sums, Locate locate) {
    if constexpr (!C::kPlain) {
      if (to_.in_floats<C>()) return RunInFloats(sums, locate);
    }
    StageHalves(sums);
    to_.skips_copy<C>(job) ? StorePanel(locate()) : HandOverPanels();
  }

 private:
  using Square = Squares<C>;

  __device__ bool transposed() const { return to_.is_transposed<C>(); }

  __device__ void AwaitPanels() { Await(shared_.panels_empty[warpgroup_], parity_ ^ 1); }

  __device__ void HandOverPanels() {
    ptx::fence_proxy_async(ptx::space_shared);
    ptx::mbarrier_arrive(&shared_.panels_full[warpgroup_]);
    parity_ ^= 1;
  }

  __device__ void StageHalves(const Sums<C>& sums) {
    static_assert(Square::kCount <= C::kPanels, "16-bit results leave in one round");
    AwaitPanels();
    WithConstant(transposed(), [&](auto transposed) {
      WithConstant(C::kPlain || to_.result.type == Type::kBf16, [&](auto bf16) {
#pragma unroll
        for (int i = 0; i < Square::kCount; ++i) {
          Square::template StageHalves<decltype(transposed)::value, decltype(bf16)::value>(
              sums + i * Square::kSums, panels_ + i * kPanelBytes);
        }
      });
    });
  }

  __device__ void StorePanel(const Tile& tile) {
    constexpr int kRowsAtOnce = kWarpgroup / 8;
    const uint32_t thread = FreshIndexInWarpgroup(), piece = thread % 8;
    const int2 corner = Square::Corner(tile, warpgroup_, 0, false, transposed());
    const int column = corner.x + piece * 8;
    auto* to = static_cast<uint16_t*>(to_.result.values) +
               (int64_t{tile.batch} * to_.m + corner.y) * to_.n + column;
    SyncWarpgroup(warpgroup_);
#pragma unroll
    for (int i = 0; i < Square::kWidth / kRowsAtOnce; ++i) {
      const int row = i * kRowsAtOnce + thread / 8;
      const uint4 eight = InShared<uint4>(SharedAddress(panels_) + Swizzled(row, piece));
      if (corner.y + row < to_.m && column < to_.n) {
        *reinterpret_cast<uint4*>(to + int64_t{row} * to_.n) = eight;
      }
    }
  }

  // Moving the sums down after each round lets one copy of this code serve them all.
  template <typename Locate>
  __device__ void RunInFloats(Sums<C>& sums, Locate locate) {
    constexpr int kPerRound = std::min(C::kPanels / 2, Square::kCount);
    constexpr int kTaken = kPerRound * Square::kSums;
    static_assert(Square::kCount % kPerRound == 0);
    const bool by_threads = C::kCanFinish && to_.exit == Exit::kThreads;
#pragma unroll 1
    for (int first = 0; first < Square::kCount; first += kPerRound) {
      by_threads ? SyncWarpgroup(warpgroup_) : AwaitPanels();
      WithConstant(transposed(), [&](auto transposed) {
#pragma unroll
        for (int i = 0; i < kPerRound; ++i) {
          Square::template StageFloats<decltype(transposed)::value>(sums + i * Square::kSums,
                                                                    panels_ + 2 * i * kPanelBytes);
        }
      });
#pragma unroll
      for (int i = kTaken; i < C::kColumns / 2; ++i) sums[i - kTaken] = sums[i];
      if (!by_threads) {
        HandOverPanels();
      } else if constexpr (C::kCanFinish) {
        to_.n % 4 == 0 ? FinishPanels<4>(locate(), 2 * first, 2 * kPerRound)
                       : FinishPanels<1>(locate(), 2 * first, 2 * kPerRound);
      }
    }
  }

  // A warp takes 16 rows of a panel at a time, and each lane kWidth neighbours in some of them.
  template <int kWidth>
  __device__ void FinishPanels(const Tile& tile, int first, int count) {
    constexpr uint32_t kTurnsPerPanel = Square::kWidth / kFinishedAtOnce, kAcross = kWarp / kWidth;
    const uint32_t thread = FreshIndexInWarpgroup(), lane = thread % kWarp;
    const uint32_t column = lane % kAcross * kWidth;
    SyncWarpgroup(warpgroup_);
#pragma unroll 1
    for (uint32_t turn = thread / kWarp; turn < count * kTurnsPerPanel; turn += 4) {
      const uint32_t panel = turn / kTurnsPerPanel;
      const uint32_t row = turn % kTurnsPerPanel * kFinishedAtOnce + lane / kAcross;
      const uint32_t from =
          SharedAddress(panels_) + panel * kPanelBytes + column % 4 * sizeof(float);
      Vector<float, kWidth> sums[kFinishedAtOnce / kWidth];
#pragma unroll
      for (int i = 0; i < kFinishedAtOnce / kWidth; ++i) {
        sums[i] = InShared<Vector<float, kWidth>>(from + Swizzled(row + i * kWidth, column / 4));
      }
      const int2 corner = Square::Corner(tile, warpgroup_, first + panel, true, transposed());
      Finish(to_.result, to_.m, to_.n, tile.batch, corner.y + row, corner.x + column, sums);
    }
  }

  Shared<C>& shared_;
  uint8_t* const panels_;
  const Destination& to_;
  const int warpgroup_;
  uint32_t parity_ = 0;
};

}  // namespace jaxbf16::gemm
