// Wrappers for wgmma: acc[64, N] = A[64, K] @ B[N, K].T, plus the old acc unless `scale_d` is zero.
//
// Warp w holds rows 16 * w to 16 * w + 15. In every 8 columns of those, a thread holds four
// accumulators: columns lane % 4 * 2 and the next, in row lane / 4 and then in row lane / 4 + 8.
#pragma once

#include <cstdint>

#include "kernels/common/dtype.h"

namespace jaxbf16::gemm {

template <DType kType>
inline constexpr char kTypeSuffix[] = ".e4m3";
template <>
inline constexpr char kTypeSuffix<DType::kE5M2>[] = ".e5m2";

// An asm statement must list every accumulator. Its inputs are numbered after them, so their
// numbers differ for each N.
#define REGS_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define REGS_16 REGS_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define REGS_32 \
  REGS_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define REGS_40 REGS_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define REGS_44 REGS_40 ", %40, %41, %42, %43"
#define REGS_48 REGS_44 ", %44, %45, %46, %47"
#define REGS_64 \
  REGS_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define REGS_96                                                                      \
  REGS_64                                                                            \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define ACC_4(i) "+f"(acc[i]), "+f"(acc[i + 1]), "+f"(acc[i + 2]), "+f"(acc[i + 3])
#define ACC_8(i) ACC_4(i), ACC_4(i + 4)
#define ACC_16(i) ACC_8(i), ACC_8(i + 8)
#define ACC_32(i) ACC_16(i), ACC_16(i + 16)
#define ACC_40(i) ACC_32(i), ACC_8(i + 32)
#define ACC_44(i) ACC_40(i), ACC_4(i + 40)
#define ACC_48(i) ACC_44(i), ACC_4(i + 44)
#define ACC_64(i) ACC_32(i), ACC_32(i + 32)
#define ACC_96(i) ACC_64(i), ACC_32(i + 64)

// This tag selects the overload of `Wgmma` for an N.
template <int kN>
struct WgmmaN {};

#define WGMMA(n, count, k_and_types, operands, scale_d_operand)                            \
  "{ .reg .pred add; setp.ne.b32 add, " scale_d_operand                                    \
  ", 0; wgmma.mma_async.sync.aligned.m64n" #n k_and_types " {" REGS_##count "}, " operands \
                                                                            ", add, 1, 1; }"

// The FP8 wgmma has a K of 32, and reads both operands from smem.
#define DEFINE_FP8(n, count, types, descriptors, scale_d_operand)                          \
  template <DType kTypeA, DType kTypeB>                                                    \
  __device__ void Wgmma(WgmmaN<n>, float* acc, uint64_t a, uint64_t b, uint32_t scale_d) { \
    asm volatile(WGMMA(n, count, "k32.f32" types, descriptors, scale_d_operand)            \
                 : ACC_##count(0)                                                          \
                 : "C"(kTypeSuffix<kTypeA>), "C"(kTypeSuffix<kTypeB>), "l"(a), "l"(b),     \
                   "r"(scale_d)                                                            \
                 : "memory");                                                              \
  }

DEFINE_FP8(16, 8, "%8%9", "%10, %11", "%12")
DEFINE_FP8(32, 16, "%16%17", "%18, %19", "%20")
DEFINE_FP8(64, 32, "%32%33", "%34, %35", "%36")
DEFINE_FP8(80, 40, "%40%41", "%42, %43", "%44")
DEFINE_FP8(88, 44, "%44%45", "%46, %47", "%48")
DEFINE_FP8(96, 48, "%48%49", "%50, %51", "%52")
DEFINE_FP8(128, 64, "%64%65", "%66, %67", "%68")
DEFINE_FP8(192, 96, "%96%97", "%98, %99", "%100")

// The tf32 wgmma has a K of 8, and takes A from registers. `a` has the thread's two rows at
// k = lane % 4, and then at k = lane % 4 + 4.
#define DEFINE_TF32(n, count, operands, scale_d_operand)                                        \
  __device__ inline void Wgmma(WgmmaN<n>, float* acc, const float (&a)[4], uint64_t b,          \
                               uint32_t scale_d) {                                              \
    asm volatile(WGMMA(n, count, "k8.f32.tf32.tf32", operands, scale_d_operand)                 \
                 : ACC_##count(0)                                                               \
                 : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])),                      \
                   "r"(__float_as_uint(a[2])), "r"(__float_as_uint(a[3])), "l"(b), "r"(scale_d) \
                 : "memory");                                                                   \
  }

DEFINE_TF32(80, 40, "{%40, %41, %42, %43}, %44", "%45")
DEFINE_TF32(88, 44, "{%44, %45, %46, %47}, %48", "%49")
DEFINE_TF32(96, 48, "{%48, %49, %50, %51}, %52", "%53")

__device__ inline void WgmmaFence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void WgmmaCommit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

__device__ inline void WgmmaWait() {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// Keeps the compiler from moving work on these registers across this point.
template <int kCount>
__device__ void FenceRegisters(float* acc) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(acc[i])::"memory");
}

// A matrix descriptor counts in units of 16 bytes, from the start of the CTA's own smem.
inline constexpr int kDescriptorUnit = 16;
__device__ inline uint32_t DescriptorAddress(uint32_t address) {
  return (address & 0x3ffff) / kDescriptorUnit;
}

// Describes K-major rows of 128 bytes, with the 128-byte swizzle and no gaps between them.
__device__ inline uint64_t SwizzledDescriptor(uint32_t units) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kEightRowStride = uint64_t{8 * 128 / kDescriptorUnit} << 32;
  return kSwizzle128 | kEightRowStride | units;
}

// Describes unswizzled rows of 16 bytes with no gaps between them. The leading byte offset is zero,
// so the second half of K reads the same bytes as the first.
__device__ inline uint64_t RepeatingDescriptor(uint32_t units) { return uint64_t{8} << 32 | units; }

}  // namespace jaxbf16::gemm
