// A K-grouped GEMM that stays balanced when a few groups have much of K.
//
// The tiles of such a group would keep a few CTAs busy long after the others have ended. So it is
// cut into pieces along K. A second launch multiplies those, and a third adds them up in order.
// With even groups, those two find nothing to do.
#include "kernels/common/warp_scan.cuh"
#include "kernels/sm90_gemm/epilogue_fusion.cuh"
#include "kernels/sm90_gemm/launch.cuh"

namespace jaxbf16::gemm {
namespace {

constexpr int kSumThreads = 256, kSumCtasPerSm = 4;

// Cuts the groups that have well over the mean number of blocks. A piece has at least
// 1 / `balancing.pieces` of all the blocks, so the pieces never outnumber their buffers.
__global__ void CutKernel(GroupTable table, Balancing balancing) {
  cudaTriggerProgrammaticLaunchCompletion();
  const int64_t total = max(table.spans[table.groups].first_tile, 1), most = balancing.pieces;
  const auto blocks_of = [&](int group) {
    return int64_t{table.spans[group + 1].first_tile - table.spans[group].first_tile};
  };
  const auto pieces_of = [&](int group) {
    const int64_t blocks = blocks_of(group);
    return (blocks - total / table.groups) * most > total ? min(blocks * most / total, blocks) : 0;
  };
  KRange* const pieces = balancing.ranges + table.groups;
  const int64_t used =
      WarpScan(table.groups, pieces_of, [&](int group, int64_t first, int64_t end) {
        const int begin = table.spans[group].first_tile, count = end - first;
        const auto cut = [&](int i, int parts) {
          return begin + int(blocks_of(group) * i / parts);
        };
        balancing.ranges[group] = count ? KRange{-1} : KRange{begin, cut(1, 1)};
        for (int i = 0; i < count; ++i)
          pieces[first + i] = {cut(i, count), cut(i + 1, count), group, count};
      });
  for (int i = used + threadIdx.x; i < most; i += blockDim.x) pieces[i] = {-1};
}

// `vectors` counts the runs of four elements in one matrix.
__global__ void __launch_bounds__(kSumThreads)
    SumKernel(const KRange* pieces, int count, const float4* parts, int64_t vectors, Output out) {
  for (int first = 0; first < count && pieces[first].begin >= 0; first += pieces[first].siblings) {
    const KRange piece = pieces[first];
    for (int64_t i = blockIdx.x * kSumThreads + threadIdx.x; i < vectors;
         i += gridDim.x * kSumThreads) {
      float4 sum = {};
#pragma unroll 4
      for (int j = first; j < first + piece.siblings; ++j) {
        const float4 part = __ldcs(parts + j * vectors + i);
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      }
      DispatchType(out.type, out.values, [&](auto* values) {
        using Four = Vector<std::remove_pointer_t<decltype(values)>, 4>;
        reinterpret_cast<Four*>(values)[piece.group * vectors + i] = {sum.x, sum.y, sum.z, sum.w};
      });
    }
  }
}

}  // namespace

cudaError_t LaunchBalanced(const Problem& problem, const Balancing& balancing, int num_sms,
                           cudaStream_t stream) {
  Problem whole = problem;
  if (balancing.pieces == 0) return LaunchGrouped(whole, ChoosePlan(whole, num_sms), stream);
  CutKernel<<<1, kWarp, 0, stream>>>(problem.groups, balancing);
  whole.k_ranges = balancing.ranges, whole.groups_are_pending = true;
  RETURN_IF_FAILED(LaunchGrouped(whole, ChoosePlan(whole, num_sms), stream));

  Problem cut = whole;
  cut.batch = balancing.pieces, cut.k_ranges += problem.batch;
  cut.out = {.values = balancing.parts, .type = DType::kF32};
  RETURN_IF_FAILED(LaunchGrouped(cut, ChoosePlan(cut, num_sms), stream));
  SumKernel<<<kSumCtasPerSm * num_sms, kSumThreads, 0, stream>>>(
      cut.k_ranges, cut.batch, reinterpret_cast<const float4*>(balancing.parts),
      int64_t{problem.m} * problem.n / 4, problem.out);
  return cudaGetLastError();
}

}  // namespace jaxbf16::gemm
