#pragma once

#include "common/bits.cuh"

namespace ptx {

DEVICE float half_to_float(unsigned short bits) {
  return bit_cast<_Float16>(bits);
}

DEVICE unsigned short float_to_half(float value) {
  return bit_cast<unsigned short>(static_cast<_Float16>(value));
}

DEVICE unsigned round_away_bits(float value, int dropped) {
  const unsigned bits = bit_cast<unsigned>(value);
  const unsigned rounded = bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1);
  return (value != value ? 0x7fffffff : rounded) >> dropped << dropped;
}

DEVICE unsigned short float_to_bfloat(float value) {
  return round_away_bits(value, 16) >> 16;
}

DEVICE float round_to_bfloat(float value) {
  return bit_cast<float>(unsigned(float_to_bfloat(value)) << 16);
}

DEVICE unsigned half_pair(float first, float second) {
  return float_to_half(first) | unsigned(float_to_half(second)) << 16;
}

DEVICE unsigned bfloat_pair(float first, float second) {
  return float_to_bfloat(first) | unsigned(float_to_bfloat(second)) << 16;
}

DEVICE unsigned finite_bfloat_pair(float first, float second) {
  const auto finite = [](float value) {
    const float largest = bit_cast<float>(0x7f7f0000);
    return fabsf(value) > largest ? copysignf(largest, value) : value;
  };
  return bfloat_pair(finite(first), finite(second));
}

DEVICE unsigned float_to_tf32(float value) {
  return round_away_bits(value, 13);
}

// For a product and a sum that float64 holds exactly.
DEVICE float truncated_multiply_add(float a, float b, float c) {
  const double exact = double(a) * b + c;
  const float nearest = exact;
  return fabs(double(nearest)) > fabs(exact) ? nextafterf(nearest, 0) : nearest;
}

}  // namespace ptx
