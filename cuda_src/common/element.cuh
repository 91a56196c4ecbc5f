// The element types of arrays, and their conversion to and from Real.
#pragma once

#include "common/bits.cuh"
#include "ptx/convert.cuh"

struct Half {
  unsigned short bits;
};

struct Bfloat {
  unsigned short bits;
};

struct Bool {
  unsigned char byte;
};

template <class T>
struct alignas(2 * sizeof(T)) Complex {
  T real;
  T imaginary;
};

// Neighbouring elements that move in one access.
template <class T, int kCount>
struct Pack {
  T element[kCount];
};

template <class T>
DEVICE Real to_real(T element) {
  return static_cast<Real>(element);
}

DEVICE Real to_real(Half element) {
  return ptx::half_to_float(element.bits);
}

DEVICE Real to_real(Bfloat element) {
  return bit_cast<float>(static_cast<unsigned>(element.bits) << 16);
}

DEVICE Real to_real(Bool element) {
  return element.byte != 0;
}

template <class T>
DEVICE T from_real(Real value) {
  return static_cast<T>(value);
}

template <>
DEVICE Half from_real<Half>(Real value) {
  return {ptx::float_to_half(value)};
}

template <>
DEVICE Bfloat from_real<Bfloat>(Real value) {
  return {ptx::float_to_bfloat(value)};
}

template <class T>
DEVICE Real rounded(Real value) {
  return to_real(from_real<T>(value));
}

template <>
DEVICE Real rounded<Bfloat>(Real value) {
  return ptx::round_to_bfloat(value);
}

// Rounds once. Elements of up to two bytes go by way of Real, which holds them all.
template <class To, class From>
DEVICE To convert(From value) {
  if constexpr (sizeof(From) < 4) {
    return to_real(value);
  } else if constexpr (sizeof(To) < 4) {
    return from_real<To>(value);
  } else {
    return static_cast<To>(value);
  }
}

template <class T, class Value, int kCount>
DEVICE void unpack(const Bits<sizeof(T) * kCount>& bits, Value (&run)[kCount]) {
  const auto pack = bit_cast<Pack<T, kCount>>(bits);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    run[i] = convert<Value>(pack.element[i]);
  }
}

template <class T>
constexpr bool kIsBfloat = false;
template <>
[[maybe_unused]] constexpr bool kIsBfloat<Bfloat> = true;

// As `unpack`, whose upper half of a bfloat16 pair would take two instructions.
template <class Input, int kCount>
DEVICE void unpack_factors(const Bits<sizeof(Input) * kCount>& bits, Real (&run)[kCount]) {
  if constexpr (kIsBfloat<Input> && kCount > 1) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      run[i] = bit_cast<float>(i % 2 ? bits.word[i / 2] & 0xffff0000u : bits.word[i / 2] << 16);
    }
  } else {
    unpack<Input>(bits, run);
  }
}
