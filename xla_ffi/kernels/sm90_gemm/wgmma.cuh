// The warpgroup matrix instruction: sums[64, N] = left[64, depth] @ right[N, depth].T + sums.
//
// Of every 16 rows and 8 columns, a thread has two neighbours in row lane / 4 and the two that are
// eight rows below, from column lane % 4 * 2 on. Warp w has rows 16 * w to 16 * w + 15.
#pragma once

#include <cstdint>

#include "kernels/sm90_gemm/problem.h"

namespace jaxbf16::gemm {

template <Type kType>
inline constexpr char kTypeSuffix[] = ".e4m3";
template <>
inline constexpr char kTypeSuffix<Type::kE5M2>[] = ".e5m2";

// An asm statement must name each register, and numbers its inputs after them.
#define NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_32                                                              \
  NAMES_8                                                                     \
  ", %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22" \
  ", %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_40 NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_44 NAMES_40 ", %40, %41, %42, %43"
#define NAMES_48 NAMES_44 ", %44, %45, %46, %47"
#define NAMES_64 \
  NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_96                                                                     \
  NAMES_64                                                                           \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_8(i) SUMS_4(i), SUMS_4(i + 4)
#define SUMS_32(i) SUMS_8(i), SUMS_8(i + 8), SUMS_8(i + 16), SUMS_8(i + 24)
#define SUMS_40(i) SUMS_32(i), SUMS_8(i + 32)
#define SUMS_44(i) SUMS_40(i), SUMS_4(i + 40)
#define SUMS_48(i) SUMS_44(i), SUMS_4(i + 44)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 32)
#define SUMS_96(i) SUMS_64(i), SUMS_32(i + 64)

template <int kColumns>
struct Width {};

#define WGMMA(columns, count, depth_and_types, operands, add_flag)                     \
  "{ .reg .pred add; setp.ne.b32 add, " add_flag                                       \
  ", 0; wgmma.mma_async.sync.aligned.m64n" #columns depth_and_types " {" NAMES_##count \
      "}, " operands ", add, 1, 1; }"

#define DEFINE_FP8(columns, count, types, descriptors, add_flag)                             \
  template <Type kLeft, Type kRight>                                                         \
  __device__ void Wgmma(Width<columns>, float* sums, uint64_t left, uint64_t right,          \
                        uint32_t add) {                                                      \
    asm volatile(WGMMA(columns, count, "k32.f32" types, descriptors, add_flag)               \
                 : SUMS_##count(0)                                                           \
                 : "C"(kTypeSuffix<kLeft>), "C"(kTypeSuffix<kRight>), "l"(left), "l"(right), \
                   "r"(add)                                                                  \
                 : "memory");                                                                \
  }

DEFINE_FP8(16, 8, "%8%9", "%10, %11", "%12")
DEFINE_FP8(64, 32, "%32%33", "%34, %35", "%36")
DEFINE_FP8(80, 40, "%40%41", "%42, %43", "%44")
DEFINE_FP8(88, 44, "%44%45", "%46, %47", "%48")
DEFINE_FP8(96, 48, "%48%49", "%50, %51", "%52")
DEFINE_FP8(128, 64, "%64%65", "%66, %67", "%68")
DEFINE_FP8(192, 96, "%96%97", "%98, %99", "%100")

// In tf32, over a depth of 8. `left` has the thread's two rows at depth lane % 4, then at 4 more.
#define DEFINE_TF32(columns, count, operands, add_flag)                                      \
  __device__ inline void Wgmma(Width<columns>, float* sums, const float (&left)[4],          \
                               uint64_t right, uint32_t add) {                               \
    asm volatile(WGMMA(columns, count, "k8.f32.tf32.tf32", operands, add_flag)               \
                 : SUMS_##count(0)                                                           \
                 : "r"(__float_as_uint(left[0])), "r"(__float_as_uint(left[1])),             \
                   "r"(__float_as_uint(left[2])), "r"(__float_as_uint(left[3])), "l"(right), \
                   "r"(add)                                                                  \
                 : "memory");                                                                \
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

// Keeps the compiler from moving work on `sums` across this point.
template <int kCount>
__device__ void Pin(float* sums) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

// Descriptors count shared memory in units of 16 bytes, from the block's own start.
inline constexpr int kUnit = 16;
__device__ inline uint32_t InUnits(uint32_t address) { return (address & 0x3ffff) / kUnit; }

// Swizzled rows of 128 bytes, in groups of eight that lie one after another.
__device__ inline uint64_t Descriptor(uint32_t units) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kGroupStride = uint64_t{8 * 128 / kUnit} << 32;
  return kSwizzle128 | kGroupStride | units;
}

// Rows of 16 bytes, one after another. The second half of the depth reads the same as the first.
__device__ inline uint64_t RepeatingDescriptor(uint32_t units) { return uint64_t{8} << 32 | units; }

}  // namespace jaxbf16::gemm
