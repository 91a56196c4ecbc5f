#pragma once

#include "common/bits.cuh"

namespace ptx {

template <int kBytes>
DEVICE Bits<kBytes> load_operand(const void* address, bool wanted = true) {
  if (!wanted) {
    return {};
  }
  machine::check_global(address, kBytes, alignof(Bits<kBytes>));
  return *static_cast<const Bits<kBytes>*>(address);
}

template <int kBytes>
DEVICE Bits<kBytes> load_stream(const void* address, bool wanted = true) {
  return load_operand<kBytes>(address, wanted);
}

template <int kBytes>
DEVICE void store_if(bool wanted, void* address, const Bits<kBytes>& bits) {
  if (wanted) {
    machine::check_global(address, kBytes, alignof(Bits<kBytes>));
    *static_cast<Bits<kBytes>*>(address) = bits;
  }
}

DEVICE void prefetch_to_l2(const void* address) {
  machine::check_global(address, 1, 1);
}

DEVICE void publish_word(unsigned long long* address, unsigned long long word) {
  store_if(true, address, bit_cast<Bits<8>>(word));
  machine::progress();
}

DEVICE unsigned long long poll_word(const unsigned long long* address) {
  if (*address == ~0ull) {
    machine::yield();
  }
  return bit_cast<unsigned long long>(load_operand<8>(address));
}

}  // namespace ptx
