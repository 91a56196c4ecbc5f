// Hopper's warpgroup matrix product (sm_90a): 64 x N sums from two operands in shared memory.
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
#define NAMES_32 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15" \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_64 NAMES_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_128 NAMES_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 32)
#define SUMS_128(i) SUMS_64(i), SUMS_64(i + 64)
#define WGMMA(SHAPE, COUNT, DESCRIPTORS, FLAGS)                                         \
  asm volatile("wgmma.mma_async.sync.aligned." SHAPE " {" NAMES_##COUNT "}, " DESCRIPTORS \
               FLAGS : SUMS_##COUNT(0) : "l"(rows), "l"(columns))
#define WGMMA_ANY_WIDTH(DEPTH_AND_TYPES, FLAGS)                 \
  if constexpr (kCount == 32) {                                 \
    WGMMA("m64n64" DEPTH_AND_TYPES, 32, "%32, %33", FLAGS);     \
  } else if constexpr (kCount == 64) {                          \
    WGMMA("m64n128" DEPTH_AND_TYPES, 64, "%64, %65", FLAGS);    \
  } else {                                                      \
    WGMMA("m64n256" DEPTH_AND_TYPES, 128, "%128, %129", FLAGS); \
  }
// clang-format on

// sums += rows x columns, over 32 bytes of each, where N is 2 * kCount.
template <Format kFormat, int kCount>
DEVICE void wgmma(float (&sums)[kCount], unsigned long long rows, unsigned long long columns) {
  if constexpr (kFormat == Format::kTf32) {
    WGMMA_ANY_WIDTH("k8.f32.tf32.tf32", ", 1, 1, 1;")
  } else if constexpr (kFormat == Format::kHalf) {
    WGMMA_ANY_WIDTH("k16.f32.f16.f16", ", 1, 1, 1, 0, 0;")
  } else {
    WGMMA_ANY_WIDTH("k16.f32.bf16.bf16", ", 1, 1, 1, 0, 0;")
  }
}

}  // namespace ptx
