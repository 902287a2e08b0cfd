// Describes a problem to the kernel that its plan names, and launches that.
#pragma once

#include <cudaTypedefs.h>

#include <utility>

#include "kernels/sm90_gemm/kernel.cuh"
#include "kernels/sm90_gemm/launch.h"

#define RETURN_IF_FAILED(call)                                                   \
  do {                                                                           \
    if (const cudaError_t status = (call); status != cudaSuccess) return status; \
  } while (false)

namespace jaxbf16::gemm {

// Row-major [batch, rows, columns], moved in swizzled boxes of `box_rows` rows of 128 bytes.
inline cudaError_t MapArray(CUtensorMap& map, const void* data, Type type, uint64_t batch,
                            uint64_t rows, uint64_t columns, uint32_t box_rows) {
  // Found at run time, so that the extension imports without a driver.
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

inline cudaError_t MapOperand(Boxes& boxes, const Operand& operand, const Problem& p, int rows,
                              int box_rows) {
  const bool batched = p.ragged == Ragged::kNo || (p.ragged == Ragged::kRows && &operand == &p.b);
  const auto map = [&](CUtensorMap& to, int box) {
    return MapArray(to, operand.values, operand.type, batched ? p.batch : 1, rows, p.k, box);
  };
  RETURN_IF_FAILED(map(boxes.whole, box_rows));
  boxes.last = boxes.whole;
  return rows % box_rows ? map(boxes.last, rows % box_rows) : cudaSuccess;
}

inline Side SideOf(const Operand& operand, int rows, int k, bool late) {
  const int k_blocks = CeilDiv(k, kBlock);
  const bool tiled = operand.blocking == Blocking::kTile;
  return {.scales = operand.scales,
          .batch_stride = ScaleRows(operand.blocking, rows) * k_blocks,
          .row_stride = tiled ? k_blocks : 1,
          .k_stride = tiled ? 1 : rows,
          .row_shift = tiled ? __builtin_ctz(kBlock) : 0,
          .rows = rows,
          .late = late};
}

// Cluster i starts on tile i of b only if one tile holds all of a's rows.
inline HeadStart HeadStartFor(const Problem& p, const Plan& plan) {
  const Shape& shape = kShapes[plan.shape];
  if (p.m > (plan.swapped ? shape.columns : shape.rows) || plan.paired || p.ragged != Ragged::kNo)
    return {};
  const auto bytes = [&](int64_t rows, Type type) {
    return static_cast<uint32_t>(std::min<int64_t>(rows * p.k * BytesOf(type), INT32_MAX));
  };
  const bool wide = p.wide_a.values;
  return {.a = static_cast<const uint8_t*>(wide ? p.wide_a.values : p.a.values),
          .b = static_cast<const uint8_t*>(p.b.values),
          .a_bytes = p.a_is_late ? 0 : bytes(p.m, wide ? p.wide_a.type : p.a.type),
          .b_bytes = bytes(p.n, p.b.type),
          .row_bytes = static_cast<uint32_t>(p.k),
          .tile_bytes = bytes(plan.swapped ? shape.rows : shape.columns, p.b.type),
          .part_bytes = static_cast<uint32_t>(BlocksPerPart(p.k, plan) * kBlock)};
}

template <typename Scheduler>
cudaError_t Describe(const Problem& p, const Plan& plan, Arguments<Scheduler>& args) {
  const Shape& shape = kShapes[plan.shape];
  const Operand &left = plan.swapped ? p.b : p.a, &right = plan.swapped ? p.a : p.b;
  const int rows = plan.swapped ? p.n : p.m, columns = plan.swapped ? p.m : p.n;
  args = {.head_start = HeadStartFor(p, plan),
          .paired = plan.paired,
          .split = plan.splits > 1,
          .scheduler = Scheduler(plan, p),
          .left = SideOf(left, rows, p.k, p.a_is_late && !plan.swapped),
          .right = SideOf(right, columns, p.k, p.a_is_late && plan.swapped),
          .source = {p.wide_a, p.m, p.k},
          .out = {p.out, p.m, p.n, ExitFor(p), plan.swapped}};
  RETURN_IF_FAILED(MapOperand(args.left_boxes, left, p, rows, shape.rows));
  if (!p.wide_a.values) {
    RETURN_IF_FAILED(MapOperand(args.right_boxes, right, p, columns, shape.columns >> plan.paired));
  }
  if (args.out.exit == Exit::kThreads) return cudaSuccess;
  return MapArray(args.out_map, p.out.values, p.out.type, Scheduler::kGroupsRows ? 1 : p.batch, p.m,
                  p.n, std::min(shape.columns, kSlab));
}

template <typename C, typename Scheduler = DenseScheduler>
cudaError_t LaunchWith(const Problem& problem, const Plan& plan, cudaStream_t stream) {
  Arguments<Scheduler> args;
  RETURN_IF_FAILED(Describe(problem, plan, args));
  const auto kernel = Kernel<C, Scheduler>;
  RETURN_IF_FAILED(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes<C>));

  const dim3 grid(plan.cluster_size(), plan.clusters);
  cudaLaunchAttribute attributes[] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                      {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed =
      problem.a_is_late || problem.ragged != Ragged::kNo;
  attributes[1].val.clusterDim = {grid.x, 1, 1};
  const unsigned count = grid.x > 1 ? 2 : 1;  // Even clusters of one block start later.
  const cudaLaunchConfig_t config{grid, C::kThreads, kSharedBytes<C>, stream, attributes, count};
  return cudaLaunchKernelEx(&config, kernel, args);
}

template <int kShape, Type kLeft, Type kRight>
cudaError_t LaunchShape(const Problem& problem, const Plan& plan, cudaStream_t stream) {
  // The tiles of the weight gradient have no plain kernels.
  if constexpr (kLeft == Type::kE4M3 && kRight == Type::kE4M3 &&
                (!kShapes[kShape].column_scales || kShapes[kShape].can_quantize())) {
    if (IsPlain(problem, plan)) {
      return LaunchWith<Config<kShape, kLeft, kRight, Results::kPlain>>(problem, plan, stream);
    }
  }
  if constexpr (!kShapes[kShape].is_plain_only()) {
    return LaunchWith<Config<kShape, kLeft, kRight, Results::kAny>>(problem, plan, stream);
  }
  return cudaErrorInvalidValue;
}

template <Type kLeft, Type kRight, size_t... kShape>
constexpr auto Launchers(std::index_sequence<kShape...>) {
  return std::array{LaunchShape<kShape, kLeft, kRight>...};
}

template <Type kLeft, Type kRight>
cudaError_t LaunchIn(const Problem& problem, const Plan& plan, cudaStream_t stream) {
  constexpr auto launchers = Launchers<kLeft, kRight>(std::make_index_sequence<kShapes.size()>{});
  return launchers[plan.shape](problem, plan, stream);
}

}  // namespace jaxbf16::gemm
