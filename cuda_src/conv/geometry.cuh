// One forward convolution in three dimensions. Lower ranks leave the leading axes at size 1, and a
// transposed convolution arrives as one of these for each phase of its output; see phases.cuh.
#pragma once

#include "common/index.cuh"

enum Padding { kZeros, kReflect, kReplicate, kCircular, kSymmetric };

// Output o and tap t read the input at o * stride + t * dilation - padding.
struct Axis {
  ARG Index input_size;
  ARG Index output_size;
  ARG Index taps;
  ARG Index stride;
  ARG Index dilation;
  ARG Index padding;
  ARG Index input_stride;  // In elements of x.
  ARG Index output_step;   // In the result's inner index.
};

struct Geometry {
  Axis depth;
  Axis height;
  Axis width;
  ARG Index samples;
  ARG Index in_channels;  // Of one group.
  ARG Index out_channels;
  ARG Index first_output;  // The inner index of output (0, 0, 0).
};

struct Source {
  ARG const void* data;
  ARG Index sample_stride;
  ARG Index channel_stride;
};

struct Filter {
  ARG const void* data;
  ARG Index group_stride;
  ARG Index out_stride;
  ARG Index in_stride;
  ARG Index depth_stride;
  ARG Index height_stride;
  ARG Index width_stride;
};

struct Point {
  Index z;
  Index y;
  Index x;
};

// The input coordinate that an output and a tap meet.
DEVICE Index reach(const Axis& axis, Index output, Index tap) {
  return output * axis.stride + (tap * axis.dilation - axis.padding);
}

DEVICE Point reach(const Geometry& geometry, Point output, Point tap) {
  return {reach(geometry.depth, output.z, tap.z), reach(geometry.height, output.y, tap.y),
          reach(geometry.width, output.x, tap.x)};
}

DEVICE Index wrap(Index index, Index period) {
  const Index rest = index % period;
  return rest < 0 ? rest + period : rest;
}

// Moves a coordinate in the padding onto the element that it repeats. False if it reads zero.
template <Padding kPadding>
DEVICE bool fold(Index& index, Index size) {
  const bool inside = index >= 0 && index < size;
  if constexpr (kPadding == kZeros) {
    return inside;
  } else if constexpr (kPadding == kReplicate) {
    index = greater(Index(0), lesser(index, size - 1));
  } else if (!inside) {
    if constexpr (kPadding == kCircular) {
      index = wrap(index, size);
    } else if constexpr (kPadding == kReflect) {
      index = wrap(index, greater(2 * size - 2, Index(1)));
      index = lesser(index, 2 * size - 2 - index);
    } else {
      index = wrap(index, 2 * size);
      index = lesser(index, 2 * size - 1 - index);
    }
  }
  return true;
}

// Where a point of the padded input is.
struct InputPlace {
  bool inside;
  Index offset;  // In x, from the start of a channel.
  Index inner;   // For the operands of `pre`; 0 when not inside.
};

template <class Config>
DEVICE InputPlace locate_input(const Geometry& geometry, Point point) {
  bool inside = true;
  Index offset = 0;
  Index inner = 0;
  const auto follow = [&](const Axis& axis, Index index) {
    inside &= fold<Config::kPadding>(index, axis.input_size);
    offset += index * axis.input_stride;
    inner = inner * axis.input_size + index;
  };
  if constexpr (Config::kRank >= 3) {
    follow(geometry.depth, point.z);
  }
  if constexpr (Config::kRank >= 2) {
    follow(geometry.height, point.y);
  }
  follow(geometry.width, point.x);
  return {inside, offset, inside ? inner : 0};
}
