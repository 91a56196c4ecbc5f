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

#include "conv/operands.cuh"
#include "conv/tiled/bundles.cuh"

// Window w of an axis takes up to `most_taps` taps of phase w % phases.
struct WindowAxis {
  Divisor count;
  Divisor short_count;  // With a tap less; see conv/phases.cuh.
  Divisor phases;       // Also the distance between a window's taps.
  ARG int most_taps;
  ARG int shift;  // Staged positions from one tap to the next.

  template <class Config>
  DEVICE Divisor count_for(Index taps, const Axis& axis) const {
    return Config::kUneven && taps < axis.taps ? short_count : count;
  }

  DEVICE int first_tap(int window) const {
    const auto [round, phase] = phases.split(window);
    return phase + round * most_taps * int(phases.value);
  }

  DEVICE int taps_from(int first, int taps) const {
    return lesser(most_taps, phases.split(taps - 1 - first).quotient + 1);
  }

  // Those of the windows before the one that starts at `first`.
  DEVICE int taps_before(int first, int taps) const {
    const int phase = phases.split(first).remainder;
    const int earlier_rounds = first - phase;
    const auto [each, longer_phases] = phases.split(taps - earlier_rounds);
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
  ARG int count;             // At most.
  ARG int slabs;             // Of each window.
  ARG int slab_bytes;        // Of packed weights, with room for the steps of the largest window.
  ARG long long tile_bytes;  // Of all the packed weights of a channel tile.

  // Those with the same first column.
  template <class Config>
  DEVICE int in_column(const Geometry& geometry, Point taps) const {
    return taps.z * int(height.count_for<Config>(taps.y, geometry.height).value);
  }

  template <class Config>
  DEVICE int count_for(const Geometry& geometry, Point taps) const {
    const int columns = width.count_for<Config>(taps.x, geometry.width).value;
    return Config::kUneven ? in_column<Config>(geometry, taps) * columns : count;
  }

  // Columns change fastest, unless some phases lack the first; see bundles.cuh.
  template <class Config>
  DEVICE Window at(int index, const Geometry& geometry, Point taps) const {
    const auto take = [&](const WindowAxis& windows, Index own_taps, const Axis& axis) {
      const auto [outer, inner] = windows.count_for<Config>(own_taps, axis).split(index);
      index = outer;
      return inner;
    };
    const int fast_column = kHasShortPhases<Config> ? 0 : take(width, taps.x, geometry.width);
    const int y = height.first_tap(take(height, taps.y, geometry.height));
    const int column = !kHasShortPhases<Config> ? fast_column
                       : Config::kRank < 3      ? index
                                                : index / int(taps.z);
    const int z = kHasShortPhases<Config> ? index - column * int(taps.z) : index;
    const int x = width.first_tap(column);
    return {{z, y, x}, height.taps_from(y, taps.y), width.taps_from(x, taps.x)};
  }

  DEVICE Point tap_of(const Window& window, int row, int column) const {
    return {window.first_tap.z, window.first_tap.y + row * Index(height.phases.value),
            window.first_tap.x + column * Index(width.phases.value)};
  }

  template <class Config>
  DEVICE Index taps_before(const Window& window, Point taps) const {
    const Index rows = window.first_tap.z * taps.y + height.taps_before(window.first_tap.y, taps.y);
    if constexpr (kHasShortPhases<Config>) {  // Each window then has one column.
      return window.first_tap.x * taps.z * taps.y + rows;
    }
    return rows * taps.x + window.rows * width.taps_before(window.first_tap.x, taps.x);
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
  static DEVICE long long slab_start(const Windows& windows, Point taps, const Window& window,
                                     int window_index, int slab) {
    if constexpr (kTight) {
      const long long before = windows.taps_before<Config>(window, taps);
      return (before * windows.slabs * kPerTap + slab * count(window)) * kBytes;
    } else {
      return (1ll * window_index * windows.slabs + slab) * windows.slab_bytes;
    }
  }
};
