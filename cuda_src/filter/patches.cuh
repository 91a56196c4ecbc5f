// Multiplies a box by a window without tensor cores. A thread keeps a patch of the tile's sums, and
// the weights of a few rows, in registers.
#pragma once

#include "common/element.cuh"
#include "filter/box.cuh"

template <class Config>
class Patches {
  using Shared = Box<Config>;
  using Run = Pack<Real, 4>;
  static constexpr int kThreadColumns = Config::kTileColumns / 4;
  static constexpr int kRows = Config::kTileRows * kThreadColumns / Config::kThreads;
  static constexpr int kChunkRows = Config::kChunkRows;
  static constexpr int kTaps = Config::kWindowColumns;

 public:
  using Entry = Real;
  static constexpr int kLeadingZeros = 0;

  static DEVICE Entry entry_of(Real weight) {
    return weight;
  }

  // With kFlushes each chunk is summed apart. Equal terms would else be rounded alike, time and
  // again.
  DEVICE void multiply(int window_rows) {
#pragma unroll 1
    for (int first = 0; first < window_rows; first += kChunkRows) {
#pragma unroll
      for (int input = 0; input < Config::kInputParts; ++input) {
#pragma unroll
        for (int weight = 0; weight < Config::kWeightParts; ++weight) {
          Run recent[kRows] = {};
          Run(&total)[kRows] = sums[input ^ weight];
          multiply_chunk(first, input, Shared::table_of(input, weight),
                         Config::kFlushes ? recent : total);
#pragma unroll
          for (int i = 0; i < 4 * kRows * Config::kFlushes; ++i) {
            total[i / 4].element[i % 4] += recent[i / 4].element[i % 4];
          }
        }
      }
    }
  }

  DEVICE void put_sums() const {
#pragma unroll
    for (int part = 0; part < Shared::kSumParts; ++part) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        shared_at<Bits<sizeof(Run)>>(Shared::sum_at(part, row + r, column)) =
            bit_cast<Bits<sizeof(Run)>>(sums[part][r]);
      }
    }
  }

 private:
  template <int kCount>
  static DEVICE auto load(int offset) {
    using Loaded = Pack<Real, (kCount + 3) / 4 * 4>;
    return bit_cast<Loaded>(shared_at<Bits<sizeof(Loaded)>>(offset));
  }

  DEVICE void multiply_chunk(int first, int part, int table, Run (&patch)[kRows]) const {
    decltype(load<kTaps>(0)) weights[kChunkRows];
#pragma unroll
    for (int i = 0; i < kRows + kChunkRows - 1; ++i) {
      if (i < kChunkRows) {
        weights[i] = load<kTaps>(Shared::template entry_at<Entry>(table, first + i, 0));
      }
      const auto values = load<kTaps + 3>(Shared::value_at(part, row + first + i, column));
#pragma unroll
      for (int r = greater(0, i - kChunkRows + 1); r <= lesser(i, kRows - 1); ++r) {
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap) {
#pragma unroll
          for (int c = 0; c < 4; ++c) {
            patch[r].element[c] += weights[i - r].element[tap] * values.element[c + tap];
          }
        }
      }
    }
  }

  const int row = ptx::thread_index() / kThreadColumns * kRows;
  const int column = ptx::thread_index() % kThreadColumns * 4;
  Run sums[Shared::kSumParts][kRows] = {};
};
