// Raw data as the memory and matrix instructions see it.
#pragma once

#include "ptx/thread.cuh"

// The number formats that tensor cores multiply.
enum class Format { kTf32, kHalf, kBfloat };

template <int kBytes>
struct alignas(kBytes < 16 ? kBytes : 16) Bits {
  unsigned word[kBytes / 4];
};

template <>
struct Bits<2> {
  unsigned short word[1];
};

template <>
struct Bits<1> {
  unsigned char word[1];
};

template <class To, class From>
DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  union {
    From from;
    To to;
  } both = {from};
  return both.to;
}

template <class T>
DEVICE T& shared_at(int offset) {
  return *reinterpret_cast<T*>(ptx::shared_memory() + offset);
}
