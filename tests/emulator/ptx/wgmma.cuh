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

template <Format kFormat, int kCount>
DEVICE void multiply_now(const machine::Deferred& product) {
  const auto operand = [](unsigned long long descriptor, int half, int rows) {
    const unsigned address = unsigned(descriptor) + half * (descriptor >> 32);
    return reinterpret_cast<const unsigned*>(machine::checked_shared(address, 16 * rows, 16));
  };
  const unsigned* rows[2] = {operand(product.first, 0, 64), operand(product.first, 1, 64)};
  const unsigned* columns[2] = {operand(product.second, 0, 2 * kCount),
                                operand(product.second, 1, 2 * kCount)};
  const int thread = thread_index() % 128;
  float* sums = static_cast<float*>(product.target);
  for (int i = 0; i < kCount; ++i) {
    const int row = thread / 32 * 16 + thread % 32 / 4 + i / 2 % 2 * 8;
    const int column = i / 4 * 8 + thread % 4 * 2 + i % 2;
    double sum = sums[i];
    for (int k = 0; k < 8; ++k) {
      sum += product_of<kFormat>(rows[k / 4][4 * row + k % 4], columns[k / 4][4 * column + k % 4]);
    }
    sums[i] = truncated(sum);
  }
}

template <Format kFormat, int kCount>
DEVICE void wgmma(float (&sums)[kCount], unsigned long long rows, unsigned long long columns) {
  machine::defer({multiply_now<kFormat, kCount>, sums, rows, columns});
}

}  // namespace ptx
