// The arithmetic of quantization. Every kernel that quantizes uses it, so all give the same bytes.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cfloat>
#include <cstdint>
#include <type_traits>

namespace jaxbf16::fp8 {

inline constexpr int kVecSize = 8;

// Eight adjacent inputs. They are packed in pairs (__nv_bfloat162, __half2 or float2), so that one
// instruction can serve two.
template <typename Pair>
struct alignas(16) Vec8 {
  Pair pairs[kVecSize / 2];
};

// The read-only cache is not for what a kernel that overlaps this one has written.
template <bool kWasPending = false, typename Pair>
__device__ Vec8<Pair> Load(const Vec8<Pair>* from) {
  Vec8<Pair> vec;
#pragma unroll
  for (int i = 0; i < sizeof vec / sizeof(uint4); ++i) {
    const uint4* address = reinterpret_cast<const uint4*>(from) + i;
    const uint4 bits = kWasPending ? __ldca(address) : __ldg(address);
    memcpy(reinterpret_cast<uint4*>(&vec) + i, &bits, sizeof bits);
  }
  return vec;
}

// `__bfloat1622float2` takes three instructions for this.
__device__ inline float2 Widen(__nv_bfloat162 pair) {
  const uint32_t bits = reinterpret_cast<const uint32_t&>(pair);
  return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000)};
}
__device__ inline float2 Widen(__half2 pair) { return __half22float2(pair); }
__device__ inline float2 Widen(float2 pair) { return pair; }

// As integers, the bits of magnitudes keep their order, with NaN above all.
__device__ inline uint32_t MagnitudeBits(float x) { return __float_as_uint(x) & 0x7fffffff; }

// Returns the bits of the larger magnitude in the pair.
template <typename Pair>
__device__ uint32_t MagnitudeBits(Pair pair) {
  return max(MagnitudeBits(Widen(pair).x), MagnitudeBits(Widen(pair).y));
}

// The result's signs mean nothing, and `MagnitudeBits` drops them.
template <typename Pair>
__device__ Pair MaxMagnitude(Pair a, Pair b) {
  auto &most = reinterpret_cast<uint32_t&>(a), &other = reinterpret_cast<uint32_t&>(b);
  if constexpr (std::is_same_v<Pair, __half2>) {
    asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(most) : "r"(other));
  } else {
    asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(most) : "r"(other));
  }
  return a;
}

__device__ inline float2 MaxMagnitude(float2 a, float2 b) {
  return {__uint_as_float(max(MagnitudeBits(a.x), MagnitudeBits(b.x))),
          __uint_as_float(max(MagnitudeBits(a.y), MagnitudeBits(b.y)))};
}

template <typename Pair>
__device__ Pair MaxMagnitude(const Vec8<Pair>& vec) {
  const Pair* pairs = vec.pairs;
  return MaxMagnitude(MaxMagnitude(pairs[0], pairs[1]), MaxMagnitude(pairs[2], pairs[3]));
}

struct Scale {
  float value, inverse;
};

// Returns the scale that brings a block's amax into the format's range. If amax is infinite or
// NaN, the scale is NaN.
template <__nv_fp8_interpretation_t kFormat>
__device__ Scale ScaleFor(uint32_t amax_bits, bool power_of_two) {
  constexpr int kTopExponent = kFormat == __NV_E4M3 ? 8 : 15;
  constexpr float kTop = 1.75f * (1 << kTopExponent);
  if (amax_bits >= 0x7f800000) return {__uint_as_float(0x7fc00000), __uint_as_float(0x7fc00000)};
  if (power_of_two) {
    // The addition carries into the exponent exactly when the significand is over 1.75.
    const int exponent = max(static_cast<int>((amax_bits + 0x1fffff) >> 23) - kTopExponent, 1);
    return {__int_as_float(exponent << 23), __int_as_float((254 - exponent) << 23)};
  }
  const float scale = fmaxf(__uint_as_float(amax_bits) * (1 / kTop), FLT_MIN);
  return {scale, __frcp_rn(scale)};
}

// Subnormal inputs count as zero, as they do for XLA on a CPU.
__device__ inline float MultiplyFlushed(float x, float y) {
  float product;
  asm("mul.rn.ftz.f32 %0, %1, %2;" : "=f"(product) : "f"(x), "f"(y));
  return product;
}

template <__nv_fp8_interpretation_t kFormat>
__device__ uint2 Encode(const float (&scaled)[kVecSize]) {
  const auto two = [&](int i) -> uint32_t {
    return __nv_cvt_float2_to_fp8x2({scaled[i], scaled[i + 1]}, __NV_SATFINITE, kFormat);
  };
  return {two(0) | two(2) << 16, two(4) | two(6) << 16};
}

template <__nv_fp8_interpretation_t kFormat, typename Pair>
__device__ uint2 Encode(const Vec8<Pair>& vec, float inverse) {
  float scaled[kVecSize];
#pragma unroll
  for (int i = 0; i < kVecSize; i += 2) {
    const float2 pair = Widen(vec.pairs[i / 2]);
    scaled[i] = MultiplyFlushed(pair.x, inverse);
    scaled[i + 1] = MultiplyFlushed(pair.y, inverse);
  }
  return Encode<kFormat>(scaled);
}

}  // namespace jaxbf16::fp8
