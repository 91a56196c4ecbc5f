// The order in which the tiled kernel works through a filter, and the layout of packed weights.
//
// A window is a set of taps that can share one staged copy of the input: each of them reads that
// copy at a fixed shift. A small filter of stride 1 is one window. Strides split the taps by phase;
// depth, wide dilation and very large filters split them further.
//
// For each window the input channels pass through shared memory in slabs of kSlabChunks chunks. A
// step is one matrix product, two chunks deep: two chunks of one tap, or, in slabs of one chunk,
// that chunk of two taps.
#pragma once

#include "conv/geometry.cuh"
#include "conv/operands.cuh"
#include "conv/tiled/bundles.cuh"

// Window w of an axis takes up to `most_taps` taps of phase w % phases.
struct WindowAxis {
  Divisor count;
  Divisor phases;  // Also the distance between a window's taps.
  ARG int most_taps;
  ARG int shift;  // Staged positions from one tap to the next.

  DEVICE int first_tap(int window) const {
    const auto [round, phase] = phases.split(window);
    return phase + round * most_taps * int(phases.value);
  }

  DEVICE int taps_from(int first, const Axis& axis) const {
    return lesser(most_taps, phases.split(int(axis.taps) - 1 - first).quotient + 1);
  }

  // Those of the windows before the one that starts at `first`.
  DEVICE int taps_before(int first, const Axis& axis) const {
    const int phase = phases.split(first).remainder;
    const int earlier_rounds = first - phase;
    const auto [each, longer_phases] = phases.split(int(axis.taps) - earlier_rounds);
    const int in_round = phase * each + lesser(phase, longer_phases);
    return earlier_rounds + lesser(in_round, phase * most_taps);
  }
};

struct Window {
  Point first_tap;
  int rows;
  int columns;
};

// The sizes that a filter's windows come in may be compiled in, so that their steps can be
// unrolled.
template <int kRowCount, int kColumnCount>
struct WindowSize {
  static constexpr int kRows = kRowCount;
  static constexpr int kColumns = kColumnCount;
};

template <class... Sizes>
struct SizeList {};

struct Windows {
  WindowAxis height;
  WindowAxis width;
  Divisor in_column;  // Windows with the same first column.
  ARG int count;
  ARG int slabs;             // Of each window.
  ARG int slab_bytes;        // Of packed weights, with room for the steps of the largest window.
  ARG long long tile_bytes;  // Of all the packed weights of a channel tile.

  // Columns change fastest, unless some phases lack the first; see bundles.cuh.
  template <class Config>
  DEVICE Window at(int index, const Geometry& geometry) const {
    const auto [outer, inner] = (kHasShortPhases<Config> ? in_column : width.count).split(index);
    const int column = kHasShortPhases<Config> ? outer : inner;
    const int rest = kHasShortPhases<Config> ? inner : outer;
    const auto [z, row] = height.count.split(rest);
    const int y = height.first_tap(row);
    const int x = width.first_tap(column);
    return {{z, y, x}, height.taps_from(y, geometry.height), width.taps_from(x, geometry.width)};
  }

  DEVICE Point tap_of(const Window& window, int row, int column) const {
    return {window.first_tap.z, window.first_tap.y + row * Index(height.phases.value),
            window.first_tap.x + column * Index(width.phases.value)};
  }

  template <class Config>
  DEVICE Index taps_before(const Window& window, const Geometry& geometry) const {
    const Index rows = window.first_tap.z * geometry.height.taps +
                       height.taps_before(window.first_tap.y, geometry.height);
    if constexpr (kHasShortPhases<Config>) {  // Each window then has one column.
      return window.first_tap.x * geometry.depth.taps * geometry.height.taps + rows;
    }
    return rows * geometry.width.taps +
           window.rows * width.taps_before(window.first_tap.x, geometry.width);
  }
};

// Packed weights are [channel tile][window][slab][step][limb][block][2 chunks][64 channels].
constexpr int kBlockChannels = 64;
constexpr int kWeightBlockBytes = 2 * kBlockChannels * sizeof(Chunk);

template <class Config>
struct StepLayout {
  static constexpr bool kPairsTaps = Config::kSlabChunks == 1;
  static constexpr int kPerTap = kPairsTaps ? 1 : Config::kSlabChunks / 2;
  // Whether a slab has room for its own window's steps alone.
  static constexpr bool kTight = !kPairsTaps && !Config::kResidentWeights;
  static constexpr int kLimbBytes = Config::kChannelBlocks * kWeightBlockBytes;
  static constexpr int kBytes = Config::Operands::kLimbs * kLimbBytes;

  static DEVICE int count(const Window& window) {
    const int taps = window.rows * window.columns;
    return kPairsTaps ? (taps + 1) / 2 : taps * kPerTap;
  }

  // In bytes, within the packed weights of a channel tile.
  static DEVICE long long slab_start(const Windows& windows, const Geometry& geometry,
                                     const Window& window, int window_index, int slab) {
    if constexpr (kTight) {
      const long long taps = windows.taps_before<Config>(window, geometry);
      return (taps * windows.slabs * kPerTap + slab * count(window)) * kBytes;
    } else {
      return (1ll * window_index * windows.slabs + slab) * windows.slab_bytes;
    }
  }
};
