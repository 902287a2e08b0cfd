// Activations that several kernels compute, so that all give the same bits.
#pragma once

#include "kernels/common/fp8.cuh"

namespace jaxbf16 {

// Unlike `__expf`, this spends no instructions on subnormal results.
__device__ inline float Exp(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.442695041f));
  return power;
}

// Unlike `__fdividef`, this spends none on a huge divisor, for which the result is zero anyway.
__device__ inline float Sigmoid(float x) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(1 + Exp(-x)));
  return inverse;
}

// This is GELU's tanh approximation. It is written as x * sigmoid(2u), because the hardware's tanh
// is too coarse for a float32 result.
__device__ inline float Gelu(float x) {
  const float u = x * fmaf(x * x, 0.044715f * 0.7978845608f, 0.7978845608f);
  return x * Sigmoid(2 * u);
}

// The empty asm hides the rounding from the compiler, which would otherwise keep the float32 values
// in registers too, and spill.
__device__ inline __nv_bfloat162 RoundToBf16(float x, float y) {
  __nv_bfloat162 pair = __floats2bfloat162_rn(x, y);
  asm volatile("" : "+r"(reinterpret_cast<uint32_t&>(pair)));
  return pair;
}

// Returns silu(gate) * up, computed in float32.
__device__ inline __nv_bfloat162 Swiglu(__nv_bfloat162 gate, __nv_bfloat162 up) {
  const float2 g = fp8::Widen(gate), u = fp8::Widen(up);
  return RoundToBf16(g.x * Sigmoid(g.x) * u.x, g.y * Sigmoid(g.y) * u.y);
}

}  // namespace jaxbf16
