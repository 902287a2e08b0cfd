// Turns a problem and its plan into the kernel's parameters, and launches the kernel.
#pragma once

#include <cudaTypedefs.h>

#include "kernels/sm90_gemm/kernel.cuh"
#include "kernels/sm90_gemm/launch.h"

#define RETURN_IF_FAILED(call)                                                   \
  do {                                                                           \
    if (const cudaError_t status = (call); status != cudaSuccess) return status; \
  } while (false)

namespace jaxbf16::gemm {

// Describes a row-major [batch, rows, columns] array to TMA. A box is `box_rows` rows of 128 bytes,
// and has the 128-byte swizzle in smem.
inline cudaError_t MakeTensorMap(CUtensorMap& map, const void* data, DType type, uint64_t batch,
                                 uint64_t rows, uint64_t columns, uint32_t box_rows) {
  // The driver's function is looked up at run time, so that the extension imports without a driver.
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  if (!encode) return cudaErrorInsufficientDriver;
  const uint32_t bytes = BytesOf(type);
  const uint64_t sizes[] = {columns, rows, batch};
  const uint64_t strides[] = {columns * bytes, rows * columns * bytes};
  const uint32_t box[] = {128 / bytes, box_rows, 1}, steps[] = {1, 1, 1};
  const CUtensorMapDataType element = bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                      : bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                   : CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
  const CUresult status =
      encode(&map, element, 3, const_cast<void*>(data), sizes, strides, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return status == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

// `operand` must refer to p.lhs or p.rhs itself, because its address says which one it is.
inline cudaError_t MakeOperandMaps(OperandMaps& maps, const Operand& operand, const Problem& p,
                                   int rows, int box_rows) {
  const bool batched =
      p.grouping == Grouping::kNone || (p.grouping == Grouping::kM && &operand == &p.rhs);
  const auto make = [&](CUtensorMap& map, int box) {
    return MakeTensorMap(map, operand.values, operand.type, batched ? p.batch : 1, rows, p.k, box);
  };
  RETURN_IF_FAILED(make(maps.whole, box_rows));
  maps.partial = maps.whole;
  return rows % box_rows ? make(maps.partial, rows % box_rows) : cudaSuccess;
}

inline OperandParams MakeOperandParams(const Operand& operand, int rows, int k, bool is_pending) {
  const int k_blocks = CeilDiv(k, kBlock);
  const bool in_128x128 = operand.blocking == Blocking::kTile;
  return {.scales = operand.scales,
          .batch_stride = ScaleRows(operand.blocking, rows) * k_blocks,
          .row_stride = in_128x128 ? k_blocks : 1,
          .k_stride = in_128x128 ? 1 : rows,
          .row_shift = in_128x128 ? __builtin_ctz(kBlock) : 0,
          .rows = rows,
          .is_pending = is_pending,
          .k_blocks = k_blocks};
}

// The prefetch assumes that cluster i starts on tile i of rhs. That is so only when one tile holds
// all the rows of lhs, so other problems prefetch nothing.
inline L2Prefetch MakeL2Prefetch(const Problem& p, const Plan& plan) {
  const TileConfig& tile = kTileConfigs[plan.tile];
  if (p.m > (plan.swap_ab ? tile.n : tile.m) || plan.multicast || p.grouping != Grouping::kNone) {
    return {};
  }
  const auto bytes = [&](int64_t rows, DType type) {
    return static_cast<uint32_t>(std::min<int64_t>(rows * p.k * BytesOf(type), INT32_MAX));
  };
  const UnquantizedOperand& x = p.unquantized_lhs;
  return {.lhs = static_cast<const uint8_t*>(x.values ? x.values : p.lhs.values),
          .rhs = static_cast<const uint8_t*>(p.rhs.values),
          .lhs_bytes = p.lhs_is_pending ? 0 : bytes(p.m, x.values ? x.type : p.lhs.type),
          .rhs_bytes = bytes(p.n, p.rhs.type),
          .row_stride = static_cast<uint32_t>(p.k),
          .tile_stride = bytes(plan.swap_ab ? tile.m : tile.n, p.rhs.type),
          .split_stride = static_cast<uint32_t>(KBlocksPerSplit(p.k, plan) * kBlock)};
}

// For a gated B, the scheduler sees one wide result, in which blocks of the gate and up take turns.
inline Problem InterleavedWithUp(Problem gate) {
  gate.n = 2 * CeilDiv(gate.n, kBlock) * kBlock;
  return gate;
}

// The caller fills in the functor, and any part of an operand after its first.
template <typename C, typename Scheduler>
cudaError_t MakeKernelParams(const Problem& p, const Plan& plan,
                             KernelParams<C, Scheduler>& params) {
  const TileConfig& tile = kTileConfigs[plan.tile];
  const Operand &a = plan.swap_ab ? p.rhs : p.lhs, &b = plan.swap_ab ? p.lhs : p.rhs;
  const int a_rows = plan.swap_ab ? p.n : p.m, b_rows = plan.swap_ab ? p.m : p.n;
  params.l2_prefetch = MakeL2Prefetch(p, plan);
  params.multicast = plan.multicast, params.split_k = plan.splits > 1;
  params.scheduler = Scheduler(plan, C::kGated ? InterleavedWithUp(p) : p);
  params.a[0] = MakeOperandParams(a, a_rows, p.k, p.lhs_is_pending && !plan.swap_ab);
  params.b[0] = MakeOperandParams(b, b_rows, p.k, p.lhs_is_pending && plan.swap_ab);
  params.quantize = {p.unquantized_lhs, p.m, p.k};
  const StoreMode store_mode = C::kHasFunctor ? StoreMode::kTma : StoreModeFor(p);
  params.epilogue = {p.out, p.m, p.n, store_mode, plan.swap_ab};
  params.stack = p.stack;
  // The prefetches end after five sixths of the mainloop, in time for the tile's stores.
  const int64_t mainloop_cycles = int64_t{KBlocksPerSplit(p.k, plan)} * tile.stage_cycles;
  params.prefetch_pause = mainloop_cycles * 5 / 6 / (2 * SubtileLayout<C>::kChunks);

  // Only the arrays that go through TMA get tensor maps.
  RETURN_IF_FAILED(MakeOperandMaps(params.a_maps[0], a, p, a_rows, tile.m));
  if (!p.unquantized_lhs.values) {
    RETURN_IF_FAILED(MakeOperandMaps(params.b_maps[0], b, p, b_rows, tile.n >> plan.multicast));
  }
  if (store_mode == StoreMode::kFused || !p.out.values) return cudaSuccess;
  const uint64_t matrices = Scheduler::kMGrouped ? 1 : p.batch * p.stack.depth;
  return MakeTensorMap(params.out_map, p.out.values, p.out.type, matrices, p.m, p.n,
                       std::min(tile.n, kWgmmaM));
}

// If it `overlaps`, this is a programmatic dependent launch.
template <typename C, typename Params>
cudaError_t LaunchClusters(void (*kernel)(Params), const Params& params, const Plan& plan,
                           bool overlaps, cudaStream_t stream) {
  RETURN_IF_FAILED(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSmemBytes<C>));

  const dim3 grid(plan.cluster_size(), plan.clusters);
  cudaLaunchAttribute attributes[] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                      {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = overlaps;
  attributes[1].val.clusterDim = {grid.x, 1, 1};

  // The cluster attribute delays the start even for a cluster of one CTA, so that leaves it out.
  const unsigned count = grid.x > 1 ? 2 : 1;
  const cudaLaunchConfig_t config{grid, C::kThreads, kSmemBytes<C>, stream, attributes, count};
  return cudaLaunchKernelEx(&config, kernel, params);
}

// The launch overlaps a kernel that writes lhs or the group table.
template <typename C, typename Scheduler>
cudaError_t LaunchWith(const KernelParams<C, Scheduler>& params, const Problem& problem,
                       const Plan& plan, cudaStream_t stream) {
  const bool overlaps = problem.lhs_is_pending || problem.groups_are_pending;
  return LaunchClusters<C>(GemmKernel<C, Scheduler>, params, plan, overlaps, stream);
}

template <typename C, typename Scheduler>
cudaError_t LaunchKernel(const Problem& problem, const Plan& plan, cudaStream_t stream) {
  KernelParams<C, Scheduler> params{};
  RETURN_IF_FAILED(MakeKernelParams(problem, plan, params));
  return LaunchWith(params, problem, plan, stream);
}

// Makes the rhs of `p` one of the parts of B.
template <typename Params>
cudaError_t SetPartOfB(Params& params, int part, const Problem& p, int box_rows) {
  params.b[part] = MakeOperandParams(p.rhs, p.n, p.k, false);
  return MakeOperandMaps(params.b_maps[part], p.rhs, p, p.n, box_rows);
}

// Launches a kernel of `OperandKind::kSummed`.
template <typename Params>
cudaError_t LaunchSumWith(const std::vector<Problem>& terms, int num_sms, cudaStream_t stream) {
  // The consumers see one long K, in which each term has whole blocks.
  Problem whole = terms[0];
  whole.k = 0;
  for (const Problem& term : terms) whole.k += CeilDiv(term.k, kBlock) * kBlock;
  const Plan plan = WidePlan(whole, num_sms);

  Params params{};
  RETURN_IF_FAILED(MakeKernelParams(terms[0], plan, params));
  params.scheduler = {plan, whole};
  for (size_t i = 1; i < terms.size(); ++i) {
    const Problem& p = terms[i];
    params.a[i] = MakeOperandParams(p.lhs, p.m, p.k, false);
    RETURN_IF_FAILED(MakeOperandMaps(params.a_maps[i], p.lhs, p, p.m, kBlock));
    RETURN_IF_FAILED(SetPartOfB(params, i, p, kTileConfigs[plan.tile].n >> plan.multicast));
  }
  return LaunchWith(params, whole, plan, stream);
}

// Walks kTileConfigs from kTile on, and launches the dense kernel for the plan's tile.
template <DType kTypeA, DType kTypeB, int kTile = 0>
cudaError_t LaunchDenseTile(const Problem& problem, const Plan& plan, cudaStream_t stream) {
  if constexpr (kTile + 1 < kDenseTiles) {
    if (plan.tile != kTile)
      return LaunchDenseTile<kTypeA, kTypeB, kTile + 1>(problem, plan, stream);
  }

  // The tiles for the weight gradient have no bf16-only kernels.
  constexpr TileConfig kConfig = kTileConfigs[kTile];
  if constexpr (kTypeA == DType::kE4M3 && kTypeB == DType::kE4M3 &&
                (!kConfig.column_scales || kConfig.can_quantize())) {
    if (FitsBf16OnlyKernel(problem, plan)) {
      using C = KernelConfig<kTile, kTypeA, kTypeB, EpilogueKind::kBf16Only>;
      return LaunchKernel<C, DenseTileScheduler>(problem, plan, stream);
    }
  }
  if constexpr (!kConfig.is_bf16_only()) {
    using C = KernelConfig<kTile, kTypeA, kTypeB, EpilogueKind::kGeneral>;
    return LaunchKernel<C, DenseTileScheduler>(problem, plan, stream);
  }
  return cudaErrorInvalidValue;
}

}  // namespace jaxbf16::gemm
