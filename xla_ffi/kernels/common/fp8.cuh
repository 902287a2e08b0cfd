// From wide floats to FP8 and its scales. Every kernel that quantizes gets its bytes from here.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cfloat>
#include <cstdint>

namespace jaxbf16::fp8 {

inline constexpr int kOctet = 8;

// Inputs are handled in pairs (__nv_bfloat162, __half2 or float2): one instruction serves two.
template <typename Pair>
struct alignas(16) Octet {
  Pair pairs[kOctet / 2];
};

template <typename Pair>
__device__ Octet<Pair> Load(const Octet<Pair>* from) {
  Octet<Pair> octet;
#pragma unroll
  for (int i = 0; i < sizeof octet / sizeof(uint4); ++i) {
    const uint4 bits = __ldg(reinterpret_cast<const uint4*>(from) + i);
    memcpy(reinterpret_cast<uint4*>(&octet) + i, &bits, sizeof bits);
  }
  return octet;
}

__device__ inline float2 Widen(__nv_bfloat162 pair) { return __bfloat1622float2(pair); }
__device__ inline float2 Widen(__half2 pair) { return __half22float2(pair); }
__device__ inline float2 Widen(float2 pair) { return pair; }

// As integers, the bits of magnitudes keep their order, with NaN above all.
__device__ inline uint32_t MagnitudeBits(float x) { return __float_as_uint(x) & 0x7fffffff; }

// Those of the larger of the two.
template <typename Pair>
__device__ uint32_t MagnitudeBits(Pair pair) {
  return max(MagnitudeBits(Widen(pair).x), MagnitudeBits(Widen(pair).y));
}

template <typename Pair>
__device__ Pair MaxMagnitude(Pair a, Pair b) {
  return __hmax2_nan(__habs2(a), __habs2(b));
}

__device__ inline float2 MaxMagnitude(float2 a, float2 b) {
  return {__uint_as_float(max(MagnitudeBits(a.x), MagnitudeBits(b.x))),
          __uint_as_float(max(MagnitudeBits(a.y), MagnitudeBits(b.y)))};
}

template <typename Pair>
__device__ Pair MaxMagnitude(const Octet<Pair>& octet) {
  const Pair* pairs = octet.pairs;
  return MaxMagnitude(MaxMagnitude(pairs[0], pairs[1]), MaxMagnitude(pairs[2], pairs[3]));
}

struct Scale {
  float value, inverse;
};

template <__nv_fp8_interpretation_t kFormat>
__device__ Scale ScaleFor(uint32_t amax_bits, bool power_of_two) {
  constexpr int kTopExponent = kFormat == __NV_E4M3 ? 8 : 15;
  constexpr float kTop = 1.75f * (1 << kTopExponent);
  if (amax_bits >= 0x7f800000) return {__uint_as_float(0x7fc00000), __uint_as_float(0x7fc00000)};
  if (power_of_two) {
    // The addition carries into the exponent just when the significand is over 1.75.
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
__device__ uint2 Encode(const float (&scaled)[kOctet]) {
  const auto two = [&](int i) -> uint32_t {
    return __nv_cvt_float2_to_fp8x2({scaled[i], scaled[i + 1]}, __NV_SATFINITE, kFormat);
  };
  return {two(0) | two(2) << 16, two(4) | two(6) << 16};
}

template <__nv_fp8_interpretation_t kFormat, typename Pair>
__device__ uint2 Encode(const Octet<Pair>& octet, float inverse) {
  float scaled[kOctet];
#pragma unroll
  for (int i = 0; i < kOctet; i += 2) {
    const float2 pair = Widen(octet.pairs[i / 2]);
    scaled[i] = MultiplyFlushed(pair.x, inverse);
    scaled[i + 1] = MultiplyFlushed(pair.y, inverse);
  }
  return Encode<kFormat>(scaled);
}

}  // namespace jaxbf16::fp8
