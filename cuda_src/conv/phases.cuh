// A launch with kPhased computes several phases of a transposed convolution. They read the same
// inputs, and differ only in where their taps and their outputs start.
#pragma once

#include "common/index.cuh"

struct Phase {
  int number;
  Index first_tap;     // In the filter.
  Index first_output;  // In the result's inner index.
};

struct PhaseAxis {
  Divisor count;
  ARG Index tap_step;
  ARG Index output_step;
};

struct Phases {
  Divisor count;
  PhaseAxis axes[3];

  // Takes the phase from a count of blocks or tiles, in which it changes fastest. So the phases
  // share their input in L2, and their stores meet there.
  template <class Config, class Count>
  DEVICE Phase take(Count& index) const {
    Phase phase = {0, 0, 0};
    if constexpr (Config::kPhased) {
      const auto [outer, number] = count.split(index);
      index = outer;
      phase.number = number;
      int rest = number;
#pragma unroll
      for (int axis = 2; axis >= 0; --axis) {
        const auto [slower, along] = axes[axis].count.split(rest);
        phase.first_tap += along * axes[axis].tap_step;
        phase.first_output += along * axes[axis].output_step;
        rest = slower;
      }
    }
    return phase;
  }

  // Each phase leaves its own moments or totals.
  template <class Config>
  DEVICE Index part(Index of_positions, const Phase& phase) const {
    return Config::kPhased ? of_positions * Index(count.value) + phase.number : of_positions;
  }
};
