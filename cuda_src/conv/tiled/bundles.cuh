// A transposed convolution computes kBundle neighbouring phases of its columns at once, as that
// many output channels for each real one.
//
// The phases from kLongPhases lack the first tap. Zero weights alone would let a NaN through, so
// that tap's windows come first, and the sums of those phases then start again.
//
// A dilated filter has taps only for every kPhaseSpacing-th phase, up to kLastPhase. The sums of
// the others are cleared at the end.
#pragma once

#include "conv/phases.cuh"

// The ends of a row may have phases outside the result.
struct Bundle {
  ARG int first_phase;  // In the first column.
  ARG int phase_end;    // In the last column.

  // From those of the earliest bundle of a launch to those of another.
  DEVICE Bundle of(const Phase& phase, const Axis& width) const {
    const Index lacking = (width.output_size - phase.outputs.x) * width.output_step;
    return {int(first_phase - phase.place.x), int(phase_end - phase.place.x + lacking)};
  }
};

struct Unbundled {
  Index channel;
  int phase;
};

// A bundle's channels are in the order of the result's memory.
template <class Config>
DEVICE Unbundled unbundled(const Geometry& geometry, Index channel) {
  if constexpr (Config::kPhasesOutermost) {
    const Index channels = geometry.out_channels / Config::kBundle;
    return {channel % channels, int(channel / channels)};
  } else {
    return {channel / Config::kBundle, int(channel % Config::kBundle)};
  }
}

template <class Config>
constexpr bool kHasShortPhases = Config::kLongPhases < Config::kBundle;

template <class Config>
DEVICE bool is_empty_phase(int phase) {
  constexpr int kSpacing = Config::kPhaseSpacing;
  return kSpacing > 1 && (phase % kSpacing != 0 || phase > Config::kLastPhase);
}
