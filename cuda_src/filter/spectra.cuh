// The blocks of a correlation by overlap and save, which cuFFT transforms between our launches.
//
// With kPairs two real blocks travel as the parts of one complex block. Real weights keep them
// apart. With kHalves the blocks are real, and their spectra half as long.
#pragma once

#include "filter/correlation.cuh"

struct Spot {
  Index plane;
  Index row;
  Index column;
};

// A box that is walked along its rows, by the threads of several launch blocks.
struct Walk {
  static constexpr int kRounds = 8;

  Divisor columns;
  Divisor rows;
  ARG Index count;
  Divisor launch_blocks;

  // Calls `visit` with each round's index, its spot, and whether that exists.
  template <int kThreads, int kUnrolled = kRounds, class Visit>
  DEVICE void for_each(const Visit& visit) const {
    const Index share = launch_blocks.split(ptx::block_index()).remainder;
#pragma unroll kUnrolled
    for (int round = 0; round < kRounds; ++round) {
      const Index index = (share * kRounds + round) * kThreads + ptx::thread_index();
      const auto [line, column] = columns.split(index);
      const auto [plane, row] = rows.split(line);
      visit(round, Spot{plane, row, column}, index < count);
    }
  }

  DEVICE int box() const {
    return launch_blocks.split(ptx::block_index()).quotient;
  }
};

struct Blocks {
  ARG void* data;
  ARG Index planes;
  ARG Index rows;
  ARG Index columns;
  ARG Index first;  // Of those in `data`, among the frame's combinations.
  ARG Index count;  // Of all.

  DEVICE Index offset(int block, const Spot& spot) const {
    return ((block * planes + spot.plane) * rows + spot.row) * columns + spot.column;
  }
};

// One block, and the results that it gives.
struct Block {
  Index combination;
  bool exists;
  Stack stack;
  Spot corner;

  template <class Frame>
  DEVICE Block(const Frame& frame, const Blocks& blocks, Index index)
      : combination(blocks.first + index),
        exists(combination < blocks.count),
        stack(frame.stack(combination)),
        corner{start(frame.depth(), blocks.planes), start(frame.rows(), blocks.rows),
               start(frame.columns(), blocks.columns)} {}

 private:
  DEVICE Index start(const Axis& axis, Index size) const {
    return axis.part(combination) * (size - axis.taps + 1);
  }
};
