// Arithmetic that the hardware does in one instruction, with float64 counterparts.
#pragma once

#include "ptx/thread.cuh"

namespace ptx {

DEVICE float power_of_two(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

DEVICE double power_of_two(double exponent) {
  return exp2(exponent);
}

DEVICE float reciprocal(float value) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(value));
  return inverse;
}

DEVICE double reciprocal(double value) {
  return 1 / value;
}

template <class T>
DEVICE T reciprocal_root(T value) {
  return rsqrt(value);
}

// Clamps to [0, 1]. NaN becomes 0.
DEVICE float saturate(float value) {
  return __saturatef(value);
}

DEVICE double saturate(double value) {
  return fmin(fmax(value, 0.0), 1.0);
}

// Unlike fmax and fmin, these two return NaN if either argument is NaN.
template <class T>
DEVICE T max_or_nan(T a, T b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(T) == 4) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
  return a > b || a != a ? a : b;
}

template <class T>
DEVICE T min_or_nan(T a, T b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(T) == 4) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
  return a < b || a != a ? a : b;
}

// The condition is part of both instructions. Left to the compiler, it would take a third.
DEVICE void add_with_square_if(bool wanted, float term, float& sum, float& squares) {
  asm("{ .reg .pred wanted; setp.ne.b32 wanted, %2, 0;"
      "@wanted add.ftz.f32 %0, %0, %3; @wanted fma.rn.ftz.f32 %1, %3, %3, %1; }"
      : "+f"(sum), "+f"(squares)
      : "r"(int(wanted)), "f"(term));
}

// Without a branch.
DEVICE void add_product_if(bool wanted, float a, float b, float& sum) {
  asm("{ .reg .pred wanted; setp.ne.b32 wanted, %3, 0; @wanted fma.rn.ftz.f32 %0, %1, %2, %0; }"
      : "+f"(sum)
      : "f"(a), "f"(b), "r"(int(wanted)));
}

// In one instruction. From a shift, the compiler makes three for the condition of a load.
DEVICE bool has_bit(unsigned bits, int place) {
  asm("and.b32 %0, %0, %1;" : "+r"(bits) : "r"(1u << place));
  return bits != 0;
}

DEVICE int lowest_bit(unsigned bits) {
  return __ffs(bits) - 1;
}

DEVICE int count_bits(unsigned bits) {
  return __popc(bits);
}

DEVICE unsigned multiply_high(unsigned a, unsigned b) {
  return __umulhi(a, b);
}

DEVICE unsigned long long multiply_high(unsigned long long a, unsigned long long b) {
  return __umul64hi(a, b);
}

}  // namespace ptx
