// The tensor cores' arithmetic. It is most of a convolution's work, so it is compiled once and
// optimised, which most kernels are not. They pass copies of their sums, since AddressSanitizer
// does not watch this file.
#include <vector>

#include "common/tensor_map.cuh"
#include "ptx/wgmma.cuh"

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

// What a tensor core makes of eight words: one row or column of an operand.
template <Format kFormat>
struct Line {
  double low[8];
  double high[8];

  void set(int k, unsigned word) {
    if constexpr (kFormat == Format::kTf32) {
      low[k] = bit_cast<float>(word & ~0x1fffu);
    } else if constexpr (kFormat == Format::kHalf) {
      low[k] = kHalves[word & 0xffff];
      high[k] = kHalves[word >> 16];
    } else {
      low[k] = bit_cast<float>(word << 16);
      high[k] = bit_cast<float>(word & ~0xffffu);
    }
  }
};

// A thread's sums come in fours, of two rows and two columns. They are rounded toward zero.
template <Format kFormat>
void add_products(float* sums, const Line<kFormat>* rows, const Line<kFormat>* columns) {
  for (int i = 0; i < 4; ++i) {
    const Line<kFormat>& row = rows[i / 2];
    const Line<kFormat>& column = columns[i % 2];
    double sum = sums[i];
    for (int k = 0; k < 8; ++k) {
      const double low = row.low[k] * column.low[k];
      sum += kFormat == Format::kTf32 ? low : low + row.high[k] * column.high[k];
    }
    sums[i] = bit_cast<double>(bit_cast<unsigned long long>(sum) & ~0x1fffffffull);
  }
}

}  // namespace

template <Format kFormat>
void add_warp_products(float* sums, const char* offers) {
  const auto word = [offers](int lane, int index) {
    return machine::offer_of<unsigned>(offers + 4 * index, lane);
  };
  const int lane = lane_index();
  Line<kFormat> rows[2], columns[2];
  for (int i = 0; i < 2; ++i) {
    for (int k = 0; k < 8; ++k) {
      rows[i].set(k, word(lane / 4 * 4 + k % 4, i + k / 4 * 2));
      columns[i].set(k, word((lane % 4 * 2 + i) * 4 + k % 4, 4 + k / 4));
    }
  }
  add_products(sums, rows, columns);
}

template <Format kFormat>
void add_group_products(float* sums, int count, Matrix rows, Matrix columns) {
  const char* shared = machine::shared_memory();
  const auto offset = [](Matrix matrix, int index, int half) {
    const int plain = 16 * (matrix.start + half * matrix.gap) + index * matrix.row_bytes;
    return swizzled(plain, matrix.row_bytes);
  };
  machine::checked_shared(offset(rows, 63, 1), 16, 16);
  machine::checked_shared(offset(columns, 2 * count - 1, 1), 16, 16);
  const auto read = [&](Line<kFormat>& line, Matrix matrix, int index) {
    for (int half = 0; half < 2; ++half) {
      const auto* words = reinterpret_cast<const unsigned*>(shared + offset(matrix, index, half));
      for (int k = 0; k < 4; ++k) {
        line.set(4 * half + k, words[k]);
      }
    }
  };
  const int thread = thread_index() % 128;
  Line<kFormat> own_rows[2], own_columns[2];
  for (int i = 0; i < 2; ++i) {
    read(own_rows[i], rows, thread / 32 * 16 + thread % 32 / 4 + i * 8);
  }
  for (int first = 0; first < count; first += 4) {
    for (int i = 0; i < 2; ++i) {
      read(own_columns[i], columns, first * 2 + thread % 4 * 2 + i);
    }
    add_products(sums + first, own_rows, own_columns);
  }
}

template void add_warp_products<Format::kTf32>(float*, const char*);
template void add_warp_products<Format::kHalf>(float*, const char*);
template void add_warp_products<Format::kBfloat>(float*, const char*);
template void add_group_products<Format::kTf32>(float*, int, Matrix, Matrix);
template void add_group_products<Format::kHalf>(float*, int, Matrix, Matrix);
template void add_group_products<Format::kBfloat>(float*, int, Matrix, Matrix);

}  // namespace ptx
