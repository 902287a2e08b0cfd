// The forward pass of `moe` for a few tokens, in two kernels that do little but read the weights.
//
// Nothing is sorted. A warp multiplies one choice's vector by 16 rows of its expert's weights, and
// quantizes that vector for itself. It differs from the GEMMs only in the order of its sums.
#include "kernels/common/activations.cuh"
#include "kernels/experts/experts.h"
#include "kernels/sm90_gemm/ptx.cuh"

namespace jaxbf16::experts {
namespace {

using Bf16Vec = fp8::Vec8<__nv_bfloat162>;

// The four lanes of a quad share a row of mma's operand A, and a column of its B.
constexpr int kWarp = 32, kQuads = 8;
constexpr int kHiddenWarps = 2, kOutputWarps = 8;

// A lane has two runs of 16 elements in a block, so that a quad's loads fill whole sectors.
constexpr int kRun = 16;
struct BlockPart {
  uint4 runs[2];
};

__device__ int Quad() { return threadIdx.x % kWarp / 4; }
__device__ int StartOfRun(int run) { return run * kBlock / 2 + threadIdx.x % 4 * kRun; }

struct WeightRow {
  __device__ WeightRow(const Weight& w, int64_t row, int k)
      : values(w.values + row * k), scales(w.scales + row / kBlock * (k / kBlock)) {}

  __device__ BlockPart Load(int block) const {
    const auto run = [&](int i) {
      return __ldcs(reinterpret_cast<const uint4*>(values + block * kBlock + StartOfRun(i)));
    };
    return {run(0), run(1)};
  }

  const uint8_t* values;
  const float* scales;
};

// A quad quantizes one block together. The previous kernel may have written it, so no load is
// through the read-only cache.
__device__ BlockPart QuantizeBlock(const __nv_bfloat16* block, bool power_of_two, float& scale) {
  uint4 bits[4];
  const auto& vecs = reinterpret_cast<const Bf16Vec(&)[4]>(bits);
  uint32_t amax = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    bits[i] = __ldcg(reinterpret_cast<const uint4*>(block + StartOfRun(i / 2)) + i % 2);
    amax = max(amax, fp8::MagnitudeBits(fp8::MaxMagnitude(vecs[i])));
  }
  for (int lanes : {1, 2}) amax = max(amax, __shfl_xor_sync(~0u, amax, lanes));
  const fp8::Scale found = fp8::ScaleFor<__NV_E4M3>(amax, power_of_two);
  scale = found.value;
  const auto run = [&](int i) {
    const uint2 low = fp8::Encode<__NV_E4M3>(vecs[2 * i], found.inverse);
    const uint2 high = fp8::Encode<__NV_E4M3>(vecs[2 * i + 1], found.inverse);
    return uint4{low.x, low.y, high.x, high.y};
  };
  return {run(0), run(1)};
}

__device__ void Mma(float4& d, uint2 upper, uint2 lower, uint2 b) {
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d.x), "+f"(d.y), "+f"(d.z), "+f"(d.w)
      : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(b.x), "r"(b.y));
}

// Returns the products of x with this quad's two rows.
//
// The eight columns of B are eight blocks of x. So each block of the weights meets all of them, and
// only the column of its own block is kept.
__device__ float2 Multiply(const __nv_bfloat16* x, int k, WeightRow upper, WeightRow lower,
                           bool power_of_two) {
  constexpr int kBlocksAtOnce = 4;  // Their loads overlap.
  const int blocks = k / kBlock;
  float2 sums = {};
#pragma unroll 1
  for (int first = 0; first < blocks; first += kQuads) {
    BlockPart of_upper[kBlocksAtOnce], of_lower[kBlocksAtOnce];
    const auto load = [&](int i) {
      if (first + i >= blocks) return;
      of_upper[i % kBlocksAtOnce] = upper.Load(first + i);
      of_lower[i % kBlocksAtOnce] = lower.Load(first + i);
    };
#pragma unroll
    for (int i = 0; i < kBlocksAtOnce; ++i) load(i);

    const int own = min(first + Quad(), blocks - 1);
    float2 scales = {__ldg(upper.scales + own), __ldg(lower.scales + own)};
    float of_x;
    const BlockPart b = QuantizeBlock(x + own * kBlock, power_of_two, of_x);
    scales.x *= of_x, scales.y *= of_x;

#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      if (first + i >= blocks) break;
      float4 d = {};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const auto eighth = [&](const BlockPart& part) {
          const uint4 run = part.runs[j / 2];
          return j % 2 ? uint2{run.z, run.w} : uint2{run.x, run.y};
        };
        Mma(d, eighth(of_upper[i % kBlocksAtOnce]), eighth(of_lower[i % kBlocksAtOnce]), eighth(b));
      }
      if (i + kBlocksAtOnce < kQuads) load(i + kBlocksAtOnce);
      const float2 scale = {__shfl_sync(~0u, scales.x, 4 * i), __shfl_sync(~0u, scales.y, 4 * i)};
      if (threadIdx.x % 4 == i / 2) {
        sums = {fmaf(i % 2 ? d.y : d.x, scale.x, sums.x), fmaf(i % 2 ? d.w : d.z, scale.y, sums.y)};
      }
    }
  }
  for (int lanes : {1, 2}) {
    sums.x += __shfl_xor_sync(~0u, sums.x, lanes), sums.y += __shfl_xor_sync(~0u, sums.y, lanes);
  }
  return sums;
}

__device__ int ExpertOf(const Choices& choices, int choice) {
  const int expert = __ldg(choices.experts + choice);
  return expert < choices.count ? expert : -1;
}

// A warp has eight columns of one choice's gate, and the same of its up.
__global__ void __launch_bounds__(kHiddenWarps* kWarp, 8) HiddenKernel(FewTokens p) {
  cudaTriggerProgrammaticLaunchCompletion();
  const int choice = blockIdx.x, expert = ExpertOf(p.choices, choice);
  if (expert < 0) return;
  const int column = (blockIdx.y * kHiddenWarps + threadIdx.x / kWarp) * kQuads + Quad();
  const int64_t row = int64_t{expert} * p.hidden_width + column;
  const WeightRow gate(p.gate, row, p.width), up(p.up, row, p.width);
  const float2 both = Multiply(p.x + int64_t{choice / p.choices.per_token} * p.width, p.width, gate,
                               up, p.power_of_two);
  if (threadIdx.x % 4) return;
  p.hidden[int64_t{choice} * p.hidden_width + column] =
      Swiglu(__float2bfloat162_rn(both.x), __float2bfloat162_rn(both.y)).x;
}

// A CTA has 16 columns of one token's result, and its warps share out that token's choices.
__global__ void __launch_bounds__(kOutputWarps* kWarp, 2) OutputKernel(FewTokens p) {
  __shared__ float parts[kOutputWarps][2 * kQuads];
  const int warp = threadIdx.x / kWarp, token = blockIdx.x, left = blockIdx.y * 2 * kQuads;
  float2 sums = {};
  for (int j = warp; j < p.choices.per_token; j += kOutputWarps) {
    const int choice = token * p.choices.per_token + j, expert = ExpertOf(p.choices, choice);
    if (expert < 0) continue;
    const int64_t row = int64_t{expert} * p.width + left + Quad();
    const WeightRow upper(p.down, row, p.hidden_width), lower(p.down, row + kQuads, p.hidden_width);
    const float weight = __ldg(p.weights + choice);

    // This kernel starts while the first one runs, so its weights can be on their way.
    if (threadIdx.x % kWarp == 0) gemm::PrefetchBytes(upper.values, 2 * kQuads * p.hidden_width);
    cudaGridDependencySynchronize();
    const float2 two = Multiply(p.hidden + int64_t{choice} * p.hidden_width, p.hidden_width, upper,
                                lower, p.power_of_two);
    const float2 rounded = fp8::Widen(__float22bfloat162_rn(two));
    sums = {fmaf(weight, rounded.x, sums.x), fmaf(weight, rounded.y, sums.y)};
  }
  if (threadIdx.x % 4 == 0) parts[warp][Quad()] = sums.x, parts[warp][kQuads + Quad()] = sums.y;

  // Even with no valid choice, this kernel must not end before the first does.
  cudaGridDependencySynchronize();
  __syncthreads();
  if (threadIdx.x >= 2 * kQuads) return;
  float total = 0;
  for (const auto& part : parts) total += part[threadIdx.x];
  p.out[int64_t{token} * p.width + left + threadIdx.x] = total;
}

}  // namespace

cudaError_t LaunchFewTokens(const FewTokens& p, cudaStream_t stream) {
  // Choices vary fastest in the grids, so that two with one expert read it at about the same time.
  const dim3 of_hidden(p.choices.tokens * p.choices.per_token,
                       p.hidden_width / (kHiddenWarps * kQuads));
  HiddenKernel<<<of_hidden, kHiddenWarps * kWarp, 0, stream>>>(p);

  cudaLaunchAttribute overlap = {cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = true;
  const dim3 of_output(p.choices.tokens, p.width / (2 * kQuads));
  const cudaLaunchConfig_t config{of_output, kOutputWarps * kWarp, 0, stream, &overlap, 1};
  const cudaError_t first = cudaGetLastError();
  return first == cudaSuccess ? cudaLaunchKernelEx(&config, OutputKernel, p) : first;
}

}  // namespace jaxbf16::experts
