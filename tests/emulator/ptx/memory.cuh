#pragma once

#include "common/bits.cuh"

namespace ptx {

template <int kBytes>
DEVICE Bits<kBytes> load_as(machine::Access access, const void* address, bool wanted) {
  if (!wanted) {
    return {};
  }
  machine::check_global(address, kBytes, alignof(Bits<kBytes>), access);
  return *static_cast<const Bits<kBytes>*>(address);
}

template <int kBytes>
DEVICE Bits<kBytes> load_operand(const void* address, bool wanted = true) {
  return load_as<kBytes>(kInPlace ? machine::kCoherentLoad : machine::kNonCoherentLoad, address,
                         wanted);
}

template <int kBytes>
DEVICE Bits<kBytes> load_stream(const void* address, bool wanted = true) {
  return load_as<kBytes>(machine::kCoherentLoad, address, wanted);
}

template <int kBytes>
DEVICE Bits<kBytes> load_once(const void* address, bool wanted) {
  return load_stream<kBytes>(address, wanted);
}

template <int kBytes>
DEVICE void store_if(bool wanted, void* address, const Bits<kBytes>& bits) {
  if (wanted) {
    machine::check_global(address, kBytes, alignof(Bits<kBytes>), machine::kStore);
    *static_cast<Bits<kBytes>*>(address) = bits;
  }
}

template <int kBytes>
DEVICE void store_to_keep_if(bool wanted, void* address, const Bits<kBytes>& bits) {
  store_if(wanted, address, bits);
}

template <class T, class Stride>
DEVICE T* stepped(T* address, int count, Stride stride) {
  return address + 1ll * count * stride;
}

DEVICE void prefetch_to_l2(const void* address) {
  machine::check_global(address, 1, 1);
}

DEVICE void publish_words(void* address, const unsigned long long* words) {
  machine::check_global(address, 16, 16);
  memcpy(address, words, 16);
  machine::posted();
}

DEVICE void poll_words(const void* address, unsigned long long* words) {
  machine::check_global(address, 16, 16);
  if (*static_cast<const unsigned long long*>(address) == ~0ull) {
    machine::poll_missed();
  }
  memcpy(words, address, 16);
}

}  // namespace ptx
