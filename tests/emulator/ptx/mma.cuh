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

template <Format kFormat>
DEVICE void mma(float* sums, const Bits<16>& rows, unsigned first, unsigned second) {
  const Bits<32> own = {{rows.word[0], rows.word[1], rows.word[2], rows.word[3], first, second}};
  const char* offers = machine::exchange(&own, 24);
  const int lane = lane_index();
  for (int i = 0; i < 4; ++i) {
    double sum = sums[i];
    for (int k = 0; k < 8; ++k) {
      const int row_lane = lane / 4 * 4 + k % 4;
      const int column_lane = (lane % 4 * 2 + i % 2) * 4 + k % 4;
      sum +=
          product_of<kFormat>(machine::offer_of<Bits<32>>(offers, row_lane).word[i / 2 + k / 4 * 2],
                              machine::offer_of<Bits<32>>(offers, column_lane).word[4 + k / 4]);
    }
    sums[i] = truncated(sum);
  }
}

}  // namespace ptx
