// Multiplies a box by a window on tensor cores, in full float32.
//
// One row of the window, applied to 16 rows of the box, is a product with a band matrix. Cut into
// blocks of 8 x 8, that has only kDiagonals different ones. Operands are split in two limbs, as
// conv/operands.cuh explains.
#pragma once

#include "common/element.cuh"
#include "conv/operands.cuh"
#include "filter/box.cuh"
#include "ptx/mma.cuh"

template <class Config>
class Bands {
  using Shared = Box<Config>;
  static constexpr int kWarpRows = Config::kTileRows / 16;
  static constexpr int kBlocks = Config::kTileColumns / 8 / (Config::kThreads / 32 / kWarpRows);
  static constexpr int kDiagonals = Config::kHalo / 8 + 1;
  static constexpr int kWeightParts = Config::kWeightParts;
  static constexpr unsigned kTf32Bits = 0xffffe000;
  using Sums = float[Shared::kSumParts][kBlocks][4];

 public:
  struct alignas(8) Entry {
    unsigned high;
    unsigned rest;
  };

  // The corner of the first block lies this far before the first tap.
  static constexpr int kLeadingZeros = 7;

  static DEVICE Entry entry_of(float weight) {
    const float high = bit_cast<float>(tf32_operand(weight) & kTf32Bits);
    return {bit_cast<unsigned>(high), ptx::bfloat_pair(high, weight - high)};
  }

  // Tensor cores truncate as they add, so they sum only a few rows at a time.
  DEVICE void multiply(int window_rows) {
#pragma unroll 1
    for (int first = 0; first < window_rows; first += Config::kChunkRows) {
      Sums recent = {};
#pragma unroll 1
      for (int tap = first; tap < lesser(first + Config::kChunkRows, window_rows); ++tap) {
#pragma unroll
        for (int input = 0; input < Config::kInputParts; ++input) {
          multiply_row(tap, input, recent);
        }
      }
      for_each_sum(
          [&](int part, int block, int i) { sums[part][block][i] += recent[part][block][i]; });
    }
  }

  DEVICE void put_sums() const {
    for_each_sum([&](int part, int block, int i) {
      const int own_row = row + lane / 4 + i / 2 * 8;
      const int own_column = column + block * 8 + lane % 4 * 2 + i % 2;
      shared_at<float>(Shared::sum_at(part, own_row, own_column)) = sums[part][block][i];
    });
  }

 private:
  template <class Visit>
  static DEVICE void for_each_sum(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < Shared::kSumParts * kBlocks * 4; ++i) {
      visit(i / 4 / kBlocks, i / 4 % kBlocks, i % 4);
    }
  }

  // The tensor cores themselves cut the first limb from a value.
  static DEVICE Bits<16> second_limb(const Bits<16>& values) {
    Bits<16> limb;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float whole = bit_cast<float>(values.word[i]);
      limb.word[i] = ptx::bfloat_pair(whole - bit_cast<float>(values.word[i] & kTf32Bits), whole);
    }
    return limb;
  }

  DEVICE void multiply_row(int tap, int input, Sums& recent) const {
    const unsigned start =
        ptx::shared_address(Shared::value_at(input, row + tap + lane % 16, column + lane / 16 * 4));
    Entry band[kWeightParts][kDiagonals][2];
#pragma unroll
    for (int step = 0; step < kBlocks + kDiagonals - 1; ++step) {
      const Bits<16> values = ptx::load_matrices(start + step * 8 * sizeof(float));
      const Bits<16> rest = second_limb(values);
      const int first = greater(0, step - kDiagonals + 1);
      const int last = lesser(step, kBlocks - 1);
#pragma unroll
      for (int part = 0; part < kWeightParts; ++part) {
        if (step < kDiagonals) {
          load_diagonal(Shared::table_of(input, part), tap, step, band[part][step]);
        }
#pragma unroll
        for (int block = first; block <= last; ++block) {
          const auto& weights = band[part][step - block];
          ptx::mma<Format::kTf32>(recent[input ^ part][block], values, weights[0].high,
                                  weights[1].high);
        }
#pragma unroll
        for (int block = first; block <= last; ++block) {
          const auto& weights = band[part][step - block];
          ptx::mma<Format::kBfloat>(recent[input ^ part][block], rest, weights[0].rest,
                                    weights[1].rest);
        }
      }
    }
  }

  DEVICE void load_diagonal(int table, int tap, int diagonal, Entry (&block)[2]) const {
    const int own = kLeadingZeros + diagonal * 8 + lane % 4 - lane / 4;
    block[0] = shared_at<Entry>(Shared::template entry_at<Entry>(table, tap, own));
    block[1] = shared_at<Entry>(Shared::template entry_at<Entry>(table, tap, own + 4));
  }

  const int lane = ptx::lane_index();
  const int row = ptx::thread_index() / 32 % kWarpRows * 16;
  const int column = ptx::thread_index() / 32 / kWarpRows * kBlocks * 8;
  Sums sums = {};
};
