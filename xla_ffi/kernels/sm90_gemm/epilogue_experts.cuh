// The functors of `moe`: the SwiGLU and its gradients, for rows that are sorted by expert.
//
// Gate and up are kept in the order of the choices, so the store warps move them row by row. In
// place of `SourceOf` and `BoxOf`, these functors have members that a whole store warp runs:
//   Load    It fills the subtiles and the functor's `Shared`, during the tile's mainloop.
//   Store   It empties the subtiles, after `Apply`.
#pragma once

#include "kernels/sm90_gemm/epilogue_swiglu_gradients.cuh"

namespace jaxbf16::gemm {

// One warpgroup's rows of a tile, as its store warp sees them.
struct ChoiceRows {
  __device__ ChoiceRows(const ExpertProducts& products, const TileCoord& tile, int warpgroup)
      : top(tile.row + warpgroup * kWgmmaM),
        choices{products.choice_of_row[top + Lane()],
                products.choice_of_row[top + kWarp + Lane()]} {}

  // Pairs 128 columns of each row's gate and up with the four subtiles, 16 bytes for each lane.
  // Padding has a negative choice, and its address must not be used.
  template <typename Visit>
  __device__ void ForEachVector(const ExpertProducts& products, int left, const uint8_t* subtiles,
                                Visit visit) const {
    __nv_bfloat16* const first =
        products.values + Lane() / 16 * products.columns + left + Lane() % 16 * 8;
    const uint32_t subtile = SmemAddress(subtiles) + Lane() / 8 * kSubtileBytes;
#pragma unroll 4
    for (int row = 0; row < kWgmmaM; ++row) {
      const int choice = __shfl_sync(~0u, row < kWarp ? choices[0] : choices[1], row);
      visit(choice, first + products.OffsetOf(choice), subtile + Swizzle128(row, Lane() % 8));
    }
  }

  int top, choices[2];
};

// The hidden activation stays in the order of the rows, for the next GEMM.
struct ExpertSwiglu : QuantizedSwiglu {
  struct Shared {};
  ExpertProducts products;

  __device__ void Load(const ChoiceRows&, int, uint8_t*, Shared&) const {}

  __device__ void Apply(WideAccumulators& acc, const Fragment& at, const Shared&) const {
    QuantizedSwiglu::Apply(acc, at);
  }

  __device__ void Store(const ChoiceRows& rows, int left, const uint8_t* subtiles) const {
    if (Lane() == 0) {
      const int32_t coords[] = {left / 2, rows.top, 0};
      ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, &of_hidden, coords,
                                subtiles + 4 * kSubtileBytes);
      ptx::cp_async_bulk_commit_group();
    }
    if (stores_products) {
      rows.ForEachVector(products, left / 2, subtiles, [](int choice, void* to, uint32_t from) {
        const uint4 vector = SmemAt<uint4>(from);
        if (choice >= 0) __stcs(static_cast<uint4*>(to), vector);
      });
    }
    ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
  }
};

// The product is dh before the routing weight, which the gradients and h are multiplied by here.
// Padding shares its blocks of tokens with real rows, so all of its inputs are zeros.
template <__nv_fp8_interpretation_t kFormat>
struct ExpertSwigluGradients : FunctorDefaults {
  struct alignas(16) Shared {
    int choices[kBlock];
    float weights[kBlock];
  };

  ExpertProducts products;
  RoutingWeights routing;
  quantize::SwigluGradients problems;
  quantize::Grid grid;

  __device__ bool stores_accumulators() const { return false; }

  __device__ void Load(const ChoiceRows& rows, int left, uint8_t* subtiles, Shared& shared) const {
    rows.ForEachVector(products, left, subtiles, [](int choice, const void* from, uint32_t to) {
      CpAsyncVector(to, from, choice);
    });
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = rows.top % kBlock + i * kWarp + Lane(), choice = rows.choices[i];
      shared.choices[row] = choice, shared.weights[row] = choice < 0 ? 0 : routing.values[choice];
    }
    CpAsyncWaitAll();
  }

  __device__ void Apply(WideAccumulators& acc, const Fragment& at, const Shared& shared) const {
    QuantizeSwigluGradients<kFormat>(acc, at, problems, grid, Rows{*this, shared});
  }

  __device__ void Store(const ChoiceRows&, int, const uint8_t*) const {}

  // See `DenseRows`.
  struct Rows {
    const ExpertSwigluGradients& functor;
    const Shared& shared;

    __device__ const __nv_bfloat16* GateOf(int choice, int64_t column) const {
      const ExpertProducts& products = functor.products;
      return products.values + column + products.OffsetOf(choice);
    }

    __device__ void Prefetch(const quantize::SwigluGradients&, const quantize::Tile& half) const {
      const int choice = shared.choices[half.thread / 2];
      if (choice < 0) return;
      const auto* gate = GateOf(choice, half.left() + half.thread % 2 * kBlock / 2);
      PrefetchLine(gate), PrefetchLine(gate + functor.products.columns);
    }

    template <typename Keep>
    __device__ void Load(const quantize::SwigluGradients&, const quantize::Tile& half,
                         Keep keep) const {
#pragma unroll
      for (int i = 0; i < quantize::kFragment; ++i) {
        const int choice = shared.choices[half.fragment_row() + i];
        if (choice < 0) continue;
        const auto* gate = GateOf(choice, half.left() + half.fragment_column());
        keep(
            i, fp8::Load(reinterpret_cast<const quantize::Bf16Row*>(gate)),
            fp8::Load(reinterpret_cast<const quantize::Bf16Row*>(gate + functor.products.columns)));
      }
    }

    __device__ __forceinline__ void Differentiate(quantize::SwigluFragments& terms,
                                                  const quantize::Tile& half,
                                                  const Bf16Fragment& gate, const Bf16Fragment& up,
                                                  const Bf16Fragment& dh) const {
      using quantize::kFragment;
      const float* const weights = shared.weights + half.fragment_row();
      float dots[kFragment];
#pragma unroll
      for (int i = 0; i < kFragment; ++i) {
        dots[i] = terms.Differentiate(i, gate[i], up[i], dh[i], weights[i]);
      }

      // Sixteen lanes have parts of the same eight rows, and reduce-scatter their sums. At each
      // step a lane keeps half of its rows, and sends the other half to its partner.
      int row = half.fragment_row();
#pragma unroll
      for (int rows = kFragment / 2; rows > 0; rows /= 2) {
        const bool lower = half.thread & 2 * rows;
#pragma unroll
        for (int i = 0; i < rows; ++i) {
          const float sent = lower ? dots[i] : dots[i + rows];
          dots[i] = (lower ? dots[i + rows] : dots[i]) + __shfl_xor_sync(~0u, sent, 2 * rows);
        }
        row += lower * rows;
      }
      const float dot = dots[0] + __shfl_xor_sync(~0u, dots[0], 1);
      if (const int choice = shared.choices[row]; choice >= 0 && half.thread % 2 == 0) {
        const int64_t first = int64_t{choice} * functor.grid.column_tiles;
        functor.routing.gradients[first + half.column_tile] = dot;
      }
    }
  };
};

// A store warp runs this. It also finds the tile's coordinates, so the consumers need not.
template <typename C, typename Scheduler, typename Functor>
__device__ void ServeExpertFunctor(SharedStorage<C>& smem, const Scheduler& scheduler,
                                   const Functor& functor, int warpgroup) {
  uint32_t phase = 0;
  scheduler.ForEachWorkTile([&](const WorkTile& work) {
    const TileCoord tile = scheduler.CoordOf(work);
    const ChoiceRows rows(functor.products, tile, warpgroup);
    __syncwarp();
    functor.Load(rows, tile.column, smem.subtiles[warpgroup], smem.gathered.of_functor);
    if (Lane() == 0) smem.gathered.origins[warpgroup] = {tile.column, tile.row};
    ptx::mbarrier_arrive(&smem.subtiles_empty[warpgroup]);
    WaitBarrier(smem.subtiles_full[warpgroup], phase);
    phase ^= 1;
    functor.Store(rows, tile.column, smem.subtiles[warpgroup]);
  });
}

}  // namespace jaxbf16::gemm
