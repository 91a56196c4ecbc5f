// What a block of dense.cu keeps in shared memory: a box of the value, and the window of the
// weights that meets it. At the end the tile's sums take their place.
#pragma once

#include "common/index.cuh"

template <class Config>
struct Box {
  static constexpr int kRows = Config::kTileRows + Config::kWindowRows - 1;
  static constexpr int kColumns = Config::kTileColumns + Config::kHalo;
  // An odd number of 16 bytes, so that rows start in different banks.
  static constexpr int kPitch = (kColumns + 3) / 8 * 8 + 4;
  static constexpr int kBytes = Config::kInputParts * kRows * kPitch * sizeof(Real);
  static constexpr int kSumPitch = Config::kTileColumns + 8;
  static constexpr int kSumParts = greater(Config::kInputParts, Config::kWeightParts);

  // A table for each part of the weights, and for complex values one more: the negated second.
  static constexpr int kTables =
      Config::kWeightParts + Config::kWeightParts / 2 * (Config::kInputParts / 2);

  static DEVICE constexpr int table_of(int input_part, int weight_part) {
    return weight_part + (input_part & weight_part);
  }

  static DEVICE int value_at(int part, int row, int column) {
    return ((part * kRows + row) * kPitch + column) * sizeof(Real);
  }

  template <class Entry>
  static DEVICE int entry_at(int table, int row, int column) {
    const int index = (table * Config::kWindowRows + row) * Config::kTablePitch + column;
    return kBytes + index * sizeof(Entry);
  }

  static DEVICE int sum_at(int part, int row, int column) {
    return ((part * Config::kTileRows + row) * kSumPitch + column) * sizeof(Real);
  }
};
