// Hopper's warpgroup matrix product (sm_90a): 64 x N sums from rows and columns.
#pragma once

#include "common/bits.cuh"
#include "ptx/thread.cuh"

namespace ptx {

// Describes an unswizzled K-major operand: rows of 16 bytes that follow each other from `start`,
// and the second 16 bytes of each row `gap` further on. Both count 16 bytes, and are below 2^14.
DEVICE unsigned long long matrix_descriptor(unsigned start, unsigned gap) {
  constexpr unsigned long long kEightRows = 8;
  return (start + (gap << 16)) | kEightRows << 32;
}

// Likewise for swizzled rows of 32, 64 or 128 bytes. The swizzle follows the address in shared
// memory, so `start` may be in any row.
template <int kRowBytes>
DEVICE unsigned long long swizzled_descriptor(unsigned start) {
  constexpr unsigned long long kEightRows = 8 * kRowBytes / 16;
  constexpr unsigned long long kMode = kRowBytes == 128 ? 1 : kRowBytes == 64 ? 2 : 3;
  return (start + (1 << 16)) | kEightRows << 32 | kMode << 62;
}

// For `wgmma_transposed`: swizzled rows of 64 halves, one for each term of the sum. The next 64 of
// each term are `gap` further on.
DEVICE unsigned long long transposed_descriptor(unsigned start, unsigned gap) {
  constexpr unsigned long long kEightRows = 64;
  return (start + (gap << 16)) | kEightRows << 32 | 1ull << 62;
}

DEVICE void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kGroupsLeft>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kGroupsLeft) : "memory");
}

// Keeps the compiler from moving a use of the sums across the fence or wait beside this call.
template <int kCount>
DEVICE void pin_registers(float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    asm volatile("" : "+f"(sums[i])::"memory");
  }
}

// clang-format off
#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_32 NAMES_16 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_48 NAMES_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_64 NAMES_48 \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_80 NAMES_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define NAMES_96 NAMES_80 \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_112 NAMES_96 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define NAMES_128 NAMES_112 \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SIXTEEN_SUMS(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_16 SIXTEEN_SUMS(0)
#define SUMS_32 SUMS_16, SIXTEEN_SUMS(16)
#define SUMS_48 SUMS_32, SIXTEEN_SUMS(32)
#define SUMS_64 SUMS_48, SIXTEEN_SUMS(48)
#define SUMS_80 SUMS_64, SIXTEEN_SUMS(64)
#define SUMS_96 SUMS_80, SIXTEEN_SUMS(80)
#define SUMS_112 SUMS_96, SIXTEEN_SUMS(96)
#define SUMS_128 SUMS_112, SIXTEEN_SUMS(112)
#define WGMMA(WIDTH, COUNT, DESCRIPTORS, DEPTH_AND_TYPES, FLAGS)                                \
  if constexpr (kWidth == WIDTH) {                                                              \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #WIDTH DEPTH_AND_TYPES " {" NAMES_##COUNT  \
                 "}, " DESCRIPTORS FLAGS : SUMS_##COUNT : "l"(rows), "l"(columns));             \
  }
#define WGMMA_ANY_WIDTH(...) \
  WGMMA(64, 32, "%32, %33", __VA_ARGS__) \
  WGMMA(96, 48, "%48, %49", __VA_ARGS__) \
  WGMMA(128, 64, "%64, %65", __VA_ARGS__) \
  WGMMA(160, 80, "%80, %81", __VA_ARGS__) \
  WGMMA(192, 96, "%96, %97", __VA_ARGS__) \
  WGMMA(224, 112, "%112, %113", __VA_ARGS__) \
  WGMMA(256, 128, "%128, %129", __VA_ARGS__)
#define WGMMA_HELD(WIDTH, COUNT, OPERANDS)                                                      \
  if constexpr (kCount == COUNT) {                                                              \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #WIDTH "k8.f32.tf32.tf32 {" NAMES_##COUNT  \
                 "}, " OPERANDS ", 1, 1, 1;" : SUMS_##COUNT : "r"(rows.word[0]),                \
                 "r"(rows.word[1]), "r"(rows.word[2]), "r"(rows.word[3]), "l"(columns));        \
  }
// clang-format on

// sums += 64 rows x kWidth columns, over 32 bytes of each. It uses the first kWidth / 2 sums.
template <Format kFormat, int kWidth, int kCount>
DEVICE void wgmma(float (&sums)[kCount], unsigned long long rows, unsigned long long columns) {
  static_assert(kWidth % 32 == 0 && kWidth >= 64 && kWidth <= 2 * kCount);
  if constexpr (kFormat == Format::kTf32) {
    WGMMA_ANY_WIDTH("k8.f32.tf32.tf32", ", 1, 1, 1;")
  } else if constexpr (kFormat == Format::kHalf) {
    WGMMA_ANY_WIDTH("k16.f32.f16.f16", ", 1, 1, 1, 0, 0;")
  } else {
    WGMMA_ANY_WIDTH("k16.f32.bf16.bf16", ", 1, 1, 1, 0, 0;")
  }
}

// For half types whose terms lie along the slower axis of both operands.
template <Format kFormat, int kCount>
DEVICE void wgmma_transposed(float (&sums)[kCount], unsigned long long rows,
                             unsigned long long columns) {
  constexpr int kWidth = 2 * kCount;
  static_assert(kWidth % 64 == 0 && kFormat != Format::kTf32);
  if constexpr (kFormat == Format::kHalf) {
    WGMMA_ANY_WIDTH("k16.f32.f16.f16", ", 1, 1, 1, 1, 1;")
  } else {
    WGMMA_ANY_WIDTH("k16.f32.bf16.bf16", ", 1, 1, 1, 1, 1;")
  }
}

// In TF32, with each warp's 16 rows in registers, as for `mma`.
template <int kCount>
DEVICE void wgmma_held(float (&sums)[kCount], const Bits<16>& rows, unsigned long long columns) {
  static_assert(kCount % 16 == 0 && kCount <= 96);
  WGMMA_HELD(32, 16, "{%16, %17, %18, %19}, %20")
  WGMMA_HELD(64, 32, "{%32, %33, %34, %35}, %36")
  WGMMA_HELD(96, 48, "{%48, %49, %50, %51}, %52")
  WGMMA_HELD(128, 64, "{%64, %65, %66, %67}, %68")
  WGMMA_HELD(160, 80, "{%80, %81, %82, %83}, %84")
  WGMMA_HELD(192, 96, "{%96, %97, %98, %99}, %100")
}

}  // namespace ptx
