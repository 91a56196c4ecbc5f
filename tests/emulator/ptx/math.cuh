#pragma once

#include "ptx/thread.cuh"

namespace ptx {

template <class T>
DEVICE T power_of_two(T exponent) {
  return exp2(exponent);
}

template <class T>
DEVICE T reciprocal(T value) {
  return 1 / value;
}

template <class T>
DEVICE T reciprocal_root(T value) {
  return 1 / sqrt(value);
}

template <class T>
DEVICE T saturate(T value) {
  return fmin(fmax(value, T(0)), T(1));
}

template <class T>
DEVICE T max_or_nan(T a, T b) {
  return a > b || a != a ? a : b;
}

template <class T>
DEVICE T min_or_nan(T a, T b) {
  return a < b || a != a ? a : b;
}

DEVICE void add_with_square_if(bool wanted, float term, float& sum, float& squares) {
  if (wanted) {
    sum += term;
    squares += term * term;
  }
}

DEVICE void add_product_if(bool wanted, float a, float b, float& sum) {
  sum = wanted ? fmaf(a, b, sum) : sum;
}

DEVICE bool has_bit(unsigned bits, int place) {
  return bits >> place & 1;
}

DEVICE int lowest_bit(unsigned bits) {
  return __builtin_ctz(bits);
}

DEVICE int count_bits(unsigned bits) {
  return __builtin_popcount(bits);
}

template <class T>
DEVICE T multiply_high(T a, T b) {
  return static_cast<unsigned __int128>(a) * b >> 8 * sizeof(T);
}

}  // namespace ptx
