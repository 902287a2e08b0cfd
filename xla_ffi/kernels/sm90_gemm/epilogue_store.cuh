// The warp that stores a warpgroup's panels for a ragged product, where a tile may reach into the
// next group. The copy engine cannot leave those rows out, so the lanes store such panels.
#pragma once

#include "kernels/sm90_gemm/epilogue.cuh"

namespace jaxbf16::gemm {

template <typename C, typename Scheduler>
__device__ void StoreRows(Shared<C>& shared, const Scheduler& scheduler, const CUtensorMap& map,
                          const Destination& to, int warpgroup) {
  constexpr int kPerRow = 128 / sizeof(uint4), kRowsAtOnce = kWarp / kPerRow;
  const bool in_floats = to.in_floats<C>();
  const int per_vector = in_floats ? 4 : 8;
  const int64_t stride = to.n / per_vector;
  auto* const out = static_cast<uint4*>(to.result.values);

  // All these warps share the zeros, and write them while the first tiles are multiplied.
  scheduler.ForEachRest([&](int first, int end) {
    const int block = blockIdx.y * gridDim.x + blockIdx.x;
    const int thread = (block * C::kWarpgroups + warpgroup) * kWarp + Lane();
    const int threads = gridDim.y * gridDim.x * C::kWarpgroups * kWarp;
    for (int64_t i = first * stride + thread; i < end * stride; i += threads) out[i] = {};
  });

  const int panels = Squares<C>::kCount << in_floats, per_round = to.panels_per_round<C>();
  const int piece = Lane() % kPerRow, own_row = Lane() / kPerRow;
  uint32_t parity = 0;
  scheduler.ForEachJob([&](const Job& job) {
    const Tile tile = scheduler.Locate(job);
#pragma unroll 1
    for (int first = 0; first < panels; first += per_round, parity ^= 1) {
      Await(shared.panels_full[warpgroup], parity);
#pragma unroll 1
      for (int i = 0; i < min(per_round, panels - first); ++i) {
        const int2 corner = Squares<C>::Corner(tile, warpgroup, first + i, in_floats, false);
        if (corner.y >= tile.kept_first && corner.y + kSlab <= tile.kept_end) {
          if (ElectOne()) {
            const int32_t at[] = {corner.x, corner.y, 0};
            ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, &map, at,
                                      shared.panels[warpgroup] + i * kPanelBytes);
            ptx::cp_async_bulk_commit_group();
            ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
          }
          continue;
        }
        const int column = corner.x + piece * per_vector;
        const int end = column < to.n ? min(tile.kept_end - corner.y, kSlab) : 0;
        const uint32_t panel = SharedAddress(shared.panels[warpgroup]) + i * kPanelBytes;
        uint4* const top = out + corner.y * stride + (in_floats ? column / 4 : column / 8);
#pragma unroll 2
        for (int row = max(tile.kept_first - corner.y, 0) + own_row; row < end;
             row += kRowsAtOnce) {
          top[row * stride] = InShared<uint4>(panel + Swizzled(row, piece));
        }
      }
      ptx::mbarrier_arrive(&shared.panels_empty[warpgroup]);
    }
  });
}

}  // namespace jaxbf16::gemm
