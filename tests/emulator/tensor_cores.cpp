// The tensor cores' arithmetic. It is most of a convolution's work, so it is compiled once and
// optimised, which kernels are not. They pass copies of their sums, since AddressSanitizer does
// not watch this file.
#include <vector>

#include "ptx/convert.cuh"

namespace ptx {
namespace {

// The host may convert in software.
const auto kHalves = [] {
  std::vector<float> values(1 << 16);
  for (int bits = 0; bits < 1 << 16; ++bits) {
    values[bits] = half_to_float(bits);
  }
  return values;
}();

// What a tensor core makes of one word of each operand.
template <Format kFormat>
inline double product_of(unsigned a, unsigned b) {
  if constexpr (kFormat == Format::kTf32) {
    return double(bit_cast<float>(a & ~0x1fffu)) * bit_cast<float>(b & ~0x1fffu);
  } else {
    const auto widen = [](unsigned bits) -> double {
      return kFormat == Format::kHalf ? kHalves[bits] : bit_cast<float>(bits << 16);
    };
    return widen(a & 0xffff) * widen(b & 0xffff) + widen(a >> 16) * widen(b >> 16);
  }
}

// Tensor cores round their sums toward zero.
inline float truncated(double sum) {
  return bit_cast<double>(bit_cast<unsigned long long>(sum) & ~0x1fffffffull);
}

}  // namespace

template <Format kFormat>
void add_warp_products(float* sums, const char* offers) {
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

template <Format kFormat>
void add_group_products(float* sums, int count, const unsigned** rows, const unsigned** columns) {
  const int thread = thread_index() % 128;
  for (int i = 0; i < count; ++i) {
    const int row = thread / 32 * 16 + thread % 32 / 4 + i / 2 % 2 * 8;
    const int column = i / 4 * 8 + thread % 4 * 2 + i % 2;
    double sum = sums[i];
    for (int k = 0; k < 8; ++k) {
      sum += product_of<kFormat>(rows[k / 4][4 * row + k % 4], columns[k / 4][4 * column + k % 4]);
    }
    sums[i] = truncated(sum);
  }
}

template void add_warp_products<Format::kTf32>(float*, const char*);
template void add_warp_products<Format::kHalf>(float*, const char*);
template void add_warp_products<Format::kBfloat>(float*, const char*);
template void add_group_products<Format::kTf32>(float*, int, const unsigned**, const unsigned**);
template void add_group_products<Format::kHalf>(float*, int, const unsigned**, const unsigned**);
template void add_group_products<Format::kBfloat>(float*, int, const unsigned**, const unsigned**);

}  // namespace ptx
