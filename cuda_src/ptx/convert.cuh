// Conversions between float32 and the narrower formats. They round to nearest.
#pragma once

#include "common/bits.cuh"
#include "ptx/thread.cuh"

namespace ptx {

DEVICE float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE unsigned short float_to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

DEVICE unsigned short float_to_bfloat(float value) {
#if __CUDA_ARCH__ >= 800
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  const unsigned bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

// Converting a pair is several times as quick as converting one value.
DEVICE float round_to_bfloat(float value) {
#if __CUDA_ARCH__ >= 800
  unsigned bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, 0f00000000;" : "=r"(bits) : "f"(value));
  return __uint_as_float(bits);
#else
  return __uint_as_float(unsigned(float_to_bfloat(value)) << 16);
#endif
}

// The rest feeds tensor cores, from sm_80. A pair has `first` in its low 16 bits.

DEVICE unsigned half_pair(float first, float second) {
  unsigned bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
  return bits;
}

DEVICE unsigned bfloat_pair(float first, float second) {
  unsigned bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
  return bits;
}

DEVICE unsigned finite_bfloat_pair(float first, float second) {
  unsigned bits;
  asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
  return bits;
}

DEVICE unsigned float_to_tf32(float value) {
  unsigned bits;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#endif
  return bits;
}

// Rounds toward zero, and so never takes finite values to infinity.
DEVICE float truncated_multiply_add(float a, float b, float c) {
  return __fmaf_rz(a, b, c);
}

}  // namespace ptx
