// How the kernels whose threads stage the factors cut up a weight's gradient.
//
// A block owns a tile of the weight: some dense channels, some shifted channels and a window of
// taps. It sums over its part of the batch, a box of positions at a time. Each factor is staged
// once for a box. The shifted one lies as [chunk][position], so a tap is a shifted address.
//
// A chunk is four channels. A line is one chunk of the shifted factor at one tap.
#pragma once

#include "grad/factors.cuh"

// Staged coordinate u is `step` * (u % stretch) + dilation * (u / stretch) from the box's corner.
// Taps share one stretch, or, where that would stage more, each has its own.
struct BoxAxis {
  Divisor stretch;
  ARG Index step;

  DEVICE Index distance(Index staged, const Axis& axis) const {
    const auto [tap, along] = stretch.split(int(staged));
    return along * step + tap * axis.dilation;
  }
};

struct Corner {
  Index sample;
  Index sample_end;
  Index channel;
  Index channel_end;
  Point point;
};

struct Box {
  Numbering extents;
  BoxAxis axes[3];
  Divisor rounds;  // Of a warp, to cover the positions.
  ARG int positions;
  ARG int chunks;
  ARG int start;  // This and the next two count bytes.
  ARG int chunk_pitch;
  ARG int limb_pitch;

  // Leaves in `position` how many samples of the box come before.
  template <class Factor>
  DEVICE InputPlace locate(const Factor& factor, const Corner& corner, int& position) const {
    const Geometry& geometry = factor.geometry;
    const Point staged = extents.take<Factor::kRank>(position);
    Point point = corner.point;
    point.x += axes[2].distance(staged.x, geometry.width);
    point.y += Factor::kRank >= 2 ? axes[1].distance(staged.y, geometry.height) : 0;
    point.z += Factor::kRank >= 3 ? axes[0].distance(staged.z, geometry.depth) : 0;
    return factor.locate(point);
  }
};

struct WeightTile {
  Point first_tap;
  Index dense_channel;  // This and the next count within the group.
  Index shifted_channel;
  Index group;
  int part;
};

struct Corners {
  Corner dense;
  Corner shifted;
};

// Of a line's sums, in a filter of the partials.
struct Entry {
  bool exists;
  Index offset;
};

DEVICE Point scaled(Point point, const Numbering& sizes) {
  return {point.z * Index(sizes.planes.value), point.y * Index(sizes.rows.value),
          point.x * Index(sizes.columns.value)};
}

DEVICE int distance_in_bytes(Point point, const long long (&steps)[3]) {
  return point.z * int(steps[0]) + point.y * int(steps[1]) + point.x * int(steps[2]);
}

template <class Config>
struct Boxing {
  static constexpr int kRank = Config::Dense::kRank;

  typename Config::Dense dense;
  typename Config::Shifted shifted;
  Box dense_box;
  Box shifted_box;
  // From a block's index to its tile and part.
  Numbering windows;
  Divisor shifted_tiles;
  Divisor dense_tiles;
  Divisor groups;
  ARG int parts;
  // From a line's index.
  Divisor line_chunks;
  Numbering window;
  Numbering boxes;  // Of one sample.
  ARG Index box_samples;
  ARG Index box_count;
  // Bytes in the shifted box, along planes, rows and columns.
  ARG long long tap_steps[3];
  ARG long long position_steps[3];
  ARG int sample_step;
  ARG int zeros;  // A chunk that comes after all that a line can reach.

  DEVICE WeightTile own_tile() const {
    int number = ptx::block_index();
    const Point own_window = windows.take<kRank>(number);
    const auto [rest, shifted_tile] = shifted_tiles.split(number);
    const auto [group_and_part, dense_tile] = dense_tiles.split(rest);
    const auto [part, group] = groups.split(group_and_part);
    return {scaled(own_window, window), Index(dense_tile) * dense_box.chunks * 4,
            Index(shifted_tile) * shifted_box.chunks * 4, group, part};
  }

  DEVICE Corners corners(const WeightTile& tile, Index box) const {
    const Point first = scaled(boxes.take<kRank>(box), dense_box.extents);
    const auto corner = [&](const Geometry& geometry, Index channel, Point tap) {
      const Index start = tile.group * geometry.in_channels;
      return Corner{box * box_samples, lesser((box + 1) * box_samples, geometry.samples),
                    start + channel, start + geometry.in_channels, reach(geometry, first, tap)};
    };
    return {corner(dense.geometry, tile.dense_channel, {}),
            corner(shifted.geometry, tile.shifted_channel, tile.first_tap)};
  }

  // From the start of a line to a dense position's term. A position that does not exist leads to
  // zeros: its dense factor is zero, but that would not mask a NaN.
  DEVICE int place_of(const Corner& corner, int position, int samples_in_word) const {
    int word = position;
    const Point at = dense_box.extents.take<kRank>(word);
    const Point point = {corner.point.z + at.z, corner.point.y + at.y, corner.point.x + at.x};
    const bool exists =
        dense.locate(point).inside && corner.sample + word * samples_in_word < corner.sample_end;
    return exists ? word * sample_step + distance_in_bytes(at, position_steps) : zeros;
  }

  // Whether a position of the shifted box counts for a bias. `first` is the dense box's corner.
  DEVICE bool counts(const WeightTile& tile, Point first, int position) const {
    const Geometry& geometry = shifted.geometry;
    const Point staged = shifted_box.extents.take<kRank>(position);
    const auto along = [](const Axis& axis, const BoxAxis& box, Index staged, Index first,
                          const Divisor& positions, Index first_tap, const Divisor& taps) {
      const Index tap = first_tap + box.stretch.split(int(staged)).quotient;
      return Counted(axis, first, positions.value, tap, taps.value).has(box.distance(staged, axis));
    };
    const BoxAxis(&axes)[3] = shifted_box.axes;
    const Numbering& sizes = dense_box.extents;
    const Point tap = tile.first_tap;
    return (kRank < 3 || along(geometry.depth, axes[0], staged.z, first.z, sizes.planes, tap.z,
                               window.planes)) &&
           (kRank < 2 ||
            along(geometry.height, axes[1], staged.y, first.y, sizes.rows, tap.y, window.rows)) &&
           along(geometry.width, axes[2], staged.x, first.x, sizes.columns, tap.x, window.columns);
  }

  DEVICE int line_start(int line) const {
    auto [tap, chunk] = line_chunks.split(line);
    return shifted_box.start + chunk * shifted_box.chunk_pitch +
           distance_in_bytes(window.take<kRank>(tap), tap_steps);
  }

  DEVICE Entry entry_of(const WeightTile& tile, int line, const Partials& partials) const {
    const Geometry& geometry = shifted.geometry;
    auto [beyond, chunk] = line_chunks.split(line);
    const Point tap = window.take<kRank>(beyond);
    const Index z = tile.first_tap.z + tap.z;
    const Index y = tile.first_tap.y + tap.y;
    const Index x = tile.first_tap.x + tap.x;
    const Index channel = tile.shifted_channel + 4 * chunk;
    const bool exists = beyond == 0 && z < geometry.depth.taps && y < geometry.height.taps &&
                        x < geometry.width.taps && channel < geometry.in_channels;
    return {exists,
            ((z * geometry.height.taps + y) * geometry.width.taps + x) * partials.tap + channel};
  }
};
