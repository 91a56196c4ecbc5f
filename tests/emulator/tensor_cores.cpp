// The tensor cores' arithmetic. It is most of a convolution's work, so it is compiled once and
// optimised, which most kernels are not. They pass copies of their sums, since AddressSanitizer
// does not watch this file.
#include <memory>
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

// Of word k of a row or column. In a transposed one the word's second half is a row further on.
int offset_of(Matrix matrix, int index, int k) {
  if (matrix.transposed) {
    return 16 * (matrix.start + index / 64 * matrix.gap) + 256 * k + index % 64 * 2;
  }
  return 16 * (matrix.start + k / 4 * matrix.gap) + index * matrix.row_bytes + k % 4 * 4;
}

template <Format kFormat>
void read(Line<kFormat>& line, const char* shared, Matrix matrix, int index) {
  const auto at = [&](int offset) { return shared + swizzled(offset, matrix.row_bytes); };
  const auto half = [&](int offset) {
    return *reinterpret_cast<const unsigned short*>(at(offset));
  };
  if (matrix.transposed) {
    for (int k = 0; k < 8; ++k) {
      const int offset = offset_of(matrix, index, k);
      line.set(k, half(offset) | unsigned(half(offset + 128)) << 16);
    }
    return;
  }
  for (int first = 0; first < 8; first += 4) {
    const auto* words = reinterpret_cast<const unsigned*>(at(offset_of(matrix, index, first)));
    for (int k = 0; k < 4; ++k) {
      line.set(first + k, words[k]);
    }
  }
}

template <Format kFormat>
void read_offered_rows(Line<kFormat>* rows, const char* offers) {
  const int first_lane = lane_index() / 4 * 4;
  for (int i = 0; i < 2; ++i) {
    for (int k = 0; k < 8; ++k) {
      rows[i].set(k, machine::offer_of<unsigned>(offers + 4 * (i + k / 4 * 2), first_lane + k % 4));
    }
  }
}

template <Format kFormat>
void add_to_rows(float* sums, int count, const Line<kFormat>* rows, Matrix columns) {
  machine::checked_shared(offset_of(columns, 2 * count - 1, 7), 4, 2);
  const char* shared = machine::shared_memory();
  const int column = thread_index() % 4 * 2;
  Line<kFormat> own_columns[2];
  for (int first = 0; first < count; first += 4) {
    for (int i = 0; i < 2; ++i) {
      read(own_columns[i], shared, columns, first * 2 + column + i);
    }
    add_products(sums + first, rows, own_columns);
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
  read_offered_rows(rows, offers);
  for (int i = 0; i < 2; ++i) {
    for (int k = 0; k < 8; ++k) {
      columns[i].set(k, word((lane % 4 * 2 + i) * 4 + k % 4, 4 + k / 4));
    }
  }
  add_products(sums, rows, columns);
}

template <Format kFormat>
void add_group_products(float* sums, int count, Matrix rows, Matrix columns) {
  machine::checked_shared(offset_of(rows, 63, 7), 4, 2);
  const int thread = thread_index() % 128;
  Line<kFormat> own_rows[2];
  for (int i = 0; i < 2; ++i) {
    read(own_rows[i], machine::shared_memory(), rows, thread / 32 * 16 + thread % 32 / 4 + i * 8);
  }
  add_to_rows(sums, count, own_rows, columns);
}

void defer_held_products(float* sums, int count, const char* offers, Matrix columns) {
  struct Held {
    Line<Format::kTf32> rows[2];
    int count;
  };
  auto* held = new Held{{}, count};
  read_offered_rows(held->rows, offers);
  const auto multiply = [](const machine::Deferred& product) {
    const std::unique_ptr<Held> held(reinterpret_cast<Held*>(product.first));
    add_to_rows(static_cast<float*>(product.target), held->count, held->rows,
                bit_cast<Matrix>(product.second));
  };
  machine::defer(
      {multiply, sums, reinterpret_cast<size_t>(held), bit_cast<unsigned long long>(columns)});
}

template void add_warp_products<Format::kTf32>(float*, const char*);
template void add_warp_products<Format::kHalf>(float*, const char*);
template void add_warp_products<Format::kBfloat>(float*, const char*);
template void add_group_products<Format::kTf32>(float*, int, Matrix, Matrix);
template void add_group_products<Format::kHalf>(float*, int, Matrix, Matrix);
template void add_group_products<Format::kBfloat>(float*, int, Matrix, Matrix);

}  // namespace ptx
