// One launch computes many phases of a transposed convolution.
//
// Its geometry has the most taps, padding and outputs of any phase. Along each axis a phase may
// have one tap less, a little less padding, and one output less.
#pragma once

#include "conv/geometry.cuh"

// Config::kPhased has one of these bits for each axis with several phases, and Config::kUneven for
// each where those differ in their taps.
enum AxisBit { kAlongDepth = 1, kAlongHeight = 2, kAlongWidth = 4 };

template <class Config>
constexpr bool kHasPhases = Config::kPhased != 0;

struct Phase {
  int number;
  Point taps;
  Point skip;  // The padding that it lacks.
  Point outputs;
  Point place;         // Of its first output in the result, from that of the earliest phase.
  Index first_tap;     // In the filter.
  Index first_output;  // In the result's inner index.

  // Of an output of the geometry.
  template <class Config>
  DEVICE bool has(Point output) const {
    return (!(Config::kPhased & kAlongDepth) || output.z < outputs.z) &&
           (!(Config::kPhased & kAlongHeight) || output.y < outputs.y) &&
           (!(Config::kPhased & kAlongWidth) || output.x < outputs.x);
  }
};

// Phases are in the order of their first taps. Their places go round within the stride, and each
// time that they do, the padding grows by one.
struct PhaseAxis {
  Divisor count;
  Divisor stride;
  ARG Index first_place;
  ARG Index place_step;
  ARG Index long_phases;  // The later ones lack a tap.
  ARG Index full_places;  // The later ones lack an output.
  ARG Index first_skip;
  ARG Index tap_step;
  ARG Index tap_stride;
  ARG Index place_stride;  // In the result's inner index.
};

struct Phases {
  Divisor count;
  PhaseAxis axes[3];

  template <class Config>
  DEVICE Phase at(const Geometry& geometry, int number) const {
    Phase phase = {kHasPhases<Config> ? number : 0};
    const auto follow = [&](const PhaseAxis& own, const Axis& axis, Index Point::* along,
                            AxisBit bit) {
      phase.taps.*along = axis.taps;
      phase.outputs.*along = axis.output_size;
      if (Config::kPhased & bit) {
        const auto [slower, index] = own.count.split(number);
        const auto [rounds, place] = own.stride.split(own.first_place + index * own.place_step);
        const Index lacks_tap = Config::kUneven & bit && index >= own.long_phases;
        number = slower;
        phase.taps.*along -= lacks_tap;
        phase.skip.*along = own.first_skip - rounds + lacks_tap * axis.dilation;
        phase.outputs.*along -= place >= own.full_places;
        phase.place.*along = place;
        phase.first_tap += index * own.tap_step + lacks_tap * own.tap_stride;
        phase.first_output += place * own.place_stride;
      }
    };
    follow(axes[2], geometry.width, &Point::x, kAlongWidth);
    follow(axes[1], geometry.height, &Point::y, kAlongHeight);
    follow(axes[0], geometry.depth, &Point::z, kAlongDepth);
    return phase;
  }

  // Takes the phase from a count of blocks or warps, in which it changes fastest. So the phases
  // share their input in L2, and their stores meet there.
  template <class Config, class Count>
  DEVICE Phase take(const Geometry& geometry, Count& index) const {
    const auto [outer, number] = kHasPhases<Config> ? count.split(index) : Split<Count>{index, 0};
    index = outer;
    return at<Config>(geometry, number);
  }

  // Each phase leaves its own moments or totals.
  template <class Config>
  DEVICE Index part(Index of_positions, const Phase& phase) const {
    return kHasPhases<Config> ? of_positions * Index(count.value) + phase.number : of_positions;
  }
};

// For a filter whose size is compiled in: whether a phase with `taps` has that one of the `most`.
template <class Config>
DEVICE bool has_tap(int tap, int most, Index taps) {
  return !Config::kUneven || tap == 0 || tap < most - 1 || tap < taps;
}

DEVICE Point reach(const Geometry& geometry, Point output, Point tap, const Phase& phase) {
  const Point point = reach(geometry, output, tap);
  return {point.z + phase.skip.z, point.y + phase.skip.y, point.x + phase.skip.x};
}

DEVICE Index output_inner(const Geometry& geometry, Point point, const Phase& phase) {
  return geometry.first_output + phase.first_output + point.z * geometry.depth.output_step +
         point.y * geometry.height.output_step + point.x * geometry.width.output_step;
}

// A tap that the phase lacks gives one that exists.
template <class Config>
DEVICE Index tap_offset(const Filter& filter, Point tap, const Phase& phase) {
  if constexpr (Config::kUneven != 0) {
    tap = {lesser(tap.z, phase.taps.z - 1), lesser(tap.y, phase.taps.y - 1),
           lesser(tap.x, phase.taps.x - 1)};
  }
  const Index in_plane = tap.y * filter.height_stride + tap.x * filter.width_stride;
  return phase.first_tap + tap.z * filter.depth_stride + in_plane;
}
