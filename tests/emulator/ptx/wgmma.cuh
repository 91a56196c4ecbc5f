#pragma once

#include "ptx/convert.cuh"

namespace ptx {

DEVICE unsigned long long matrix_descriptor(unsigned start, unsigned gap) {
  if (start >= 1 << 14 || gap >= 1 << 14) {
    machine::fail("an operand that no descriptor can hold");
  }
  return 16 * start | 16ull * gap << 32;
}

DEVICE void wgmma_fence() {}

DEVICE void wgmma_commit() {
  machine::close_group();
}

template <int kGroupsLeft>
DEVICE void wgmma_wait() {
  machine::finish_groups(kGroupsLeft);
}

template <int kCount>
DEVICE void pin_registers(float (&)[kCount]) {}

// In tensor_cores.cpp.
template <Format kFormat>
void add_group_products(float* sums, int count, const unsigned** rows, const unsigned** columns);

template <Format kFormat, int kCount>
DEVICE void multiply_now(const machine::Deferred& product) {
  const auto operand = [](unsigned long long descriptor, int half, int rows) {
    const unsigned address = unsigned(descriptor) + half * (descriptor >> 32);
    return reinterpret_cast<const unsigned*>(machine::checked_shared(address, 16 * rows, 16));
  };
  const unsigned* rows[2] = {operand(product.first, 0, 64), operand(product.first, 1, 64)};
  const unsigned* columns[2] = {operand(product.second, 0, 2 * kCount),
                                operand(product.second, 1, 2 * kCount)};
  float copy[kCount];
  memcpy(copy, product.target, sizeof(copy));
  add_group_products<kFormat>(copy, kCount, rows, columns);
  memcpy(product.target, copy, sizeof(copy));
}

template <Format kFormat, int kCount>
DEVICE void wgmma(float (&sums)[kCount], unsigned long long rows, unsigned long long columns) {
  machine::defer({multiply_now<kFormat, kCount>, sums, rows, columns});
}

}  // namespace ptx
