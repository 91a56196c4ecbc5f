#pragma once

#include "ptx/convert.cuh"

namespace ptx {

DEVICE Bits<16> load_matrices(unsigned row_address) {
  const auto row = *reinterpret_cast<Bits<16>*>(machine::checked_shared(row_address, 16, 16));
  const char* rows = machine::exchange(&row, 16);
  Bits<16> bits;
  for (int i = 0; i < 4; ++i) {
    bits.word[i] =
        machine::offer_of<Bits<16>>(rows, 8 * i + lane_index() / 4).word[lane_index() % 4];
  }
  return bits;
}

DEVICE void store_transposed_matrices(unsigned column_address, const Bits<16>& bits) {
  const char* offers = machine::exchange(&bits, 16);
  const int matrix = lane_index() / 8;
  const int column = lane_index() % 8;
  auto* target = reinterpret_cast<unsigned short*>(machine::checked_shared(column_address, 16, 16));
  for (int row = 0; row < 8; ++row) {
    const unsigned pair = machine::offer_of<Bits<16>>(offers, 4 * row + column / 2).word[matrix];
    target[row] = pair >> 16 * (column % 2);
  }
}

// In tensor_cores.cpp.
template <Format kFormat>
void add_warp_products(float* sums, const char* offers);

template <Format kFormat>
DEVICE void mma(float* sums, const Bits<16>& rows, unsigned first, unsigned second) {
  const Bits<32> own = {{rows.word[0], rows.word[1], rows.word[2], rows.word[3], first, second}};
  const char* offers = machine::exchange(&own, 24);
  Bits<16> copy;
  memcpy(&copy, sums, sizeof(copy));
  add_warp_products<kFormat>(reinterpret_cast<float*>(&copy), offers);
  memcpy(sums, &copy, sizeof(copy));
}

}  // namespace ptx
