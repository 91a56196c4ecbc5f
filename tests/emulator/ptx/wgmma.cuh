#pragma once

#include "ptx/convert.cuh"

namespace ptx {

struct Matrix {
  short start;
  short gap;
  short row_bytes;
  short transposed;
};

DEVICE unsigned long long matrix_descriptor(unsigned start, unsigned gap) {
  if (start >= 1 << 14 || gap >= 1 << 14) {
    machine::fail("an operand that no descriptor can hold");
  }
  return bit_cast<unsigned long long>(Matrix{short(start), short(gap), 16, false});
}

template <int kRowBytes>
DEVICE unsigned long long swizzled_descriptor(unsigned start) {
  auto matrix = bit_cast<Matrix>(matrix_descriptor(start, 1));
  matrix.row_bytes = kRowBytes;
  return bit_cast<unsigned long long>(matrix);
}

DEVICE unsigned long long transposed_descriptor(unsigned start, unsigned gap) {
  auto matrix = bit_cast<Matrix>(matrix_descriptor(start, gap));
  matrix.row_bytes = 128;
  matrix.transposed = true;
  return bit_cast<unsigned long long>(matrix);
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
void add_group_products(float* sums, int count, Matrix rows, Matrix columns);
void defer_held_products(float* sums, int count, const char* offers, Matrix columns);

template <Format kFormat, int kCount>
DEVICE void multiply_now(const machine::Deferred& product) {
  float copy[kCount];
  memcpy(copy, product.target, sizeof(copy));
  add_group_products<kFormat>(copy, kCount, bit_cast<Matrix>(product.first),
                              bit_cast<Matrix>(product.second));
  memcpy(product.target, copy, sizeof(copy));
}

template <Format kFormat, int kWidth, int kCount>
DEVICE void wgmma(float (&sums)[kCount], unsigned long long rows, unsigned long long columns) {
  machine::defer({multiply_now<kFormat, kWidth / 2>, sums, rows, columns});
}

template <Format kFormat, int kCount>
DEVICE void wgmma_transposed(float (&sums)[kCount], unsigned long long rows,
                             unsigned long long columns) {
  wgmma<kFormat, 2 * kCount>(sums, rows, columns);
}

template <int kCount>
DEVICE void wgmma_held(float (&sums)[kCount], const Bits<16>& rows, unsigned long long columns) {
  defer_held_products(sums, kCount, machine::exchange(&rows, 16), bit_cast<Matrix>(columns));
}

}  // namespace ptx
