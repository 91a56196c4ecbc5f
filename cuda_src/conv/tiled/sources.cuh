// Which elements of x a staging thread loads for one window of a tile, and where it puts them.
//
// A thread has kPositions of them, kSpacing apart, and reads them for channel after channel.
// Every load has an address that exists, because that is cheaper than a condition on each.
#pragma once

#include "conv/tiled/tiles.cuh"

template <class Config>
class Sources {
  using Settings = typename Config::LoaderSettings;

 public:
  static constexpr int kCount = Settings::kPositions;
  static constexpr int kSpacing = kWarpgroup / Settings::kWays;

  DEVICE Sources(const Args<Config>& args, const Tile& tile, const Window& window, int first)
      : first(first) {
    const Geometry& geometry = args.geometry;
    const auto input_point = [&](Point staged) {
      return reach(geometry, {staged.z, staged.y, tile.column + staged.x}, window.first_tap,
                   tile.phase);
    };
#pragma unroll
    for (int p = 0; p < kCount; ++p) {
      const int position = first + p * kSpacing;
      const Coordinates at = coordinates_of(args, tile, position);
      const InputPlace place = locate_input<Config>(geometry, input_point(at.point));
      const bool staged = position < args.tiling.staged_positions;
      const bool exists = place.inside && at.in_panel;
      const Index sample_offset = Config::kSpansSamples ? at.sample * args.x.sample_stride : 0;
      padding |= unsigned(staged && !exists) << p;
      offsets[p] = staged && exists ? sample_offset + place.offset : 0;
      samples[p] = lesser(at.sample, geometry.samples - 1);
      inners[p] = place.inner;
    }
    if constexpr (Settings::kUnbroken) {
      follow_memory(args, tile, input_point({0, 0, 0}));
    }
  }

  // In x, from the start of a channel, is offset(p) + ahead(p).
  DEVICE Index offset(int p) const {
    return Settings::kUnbroken ? inners[0] : offsets[p];
  }

  static DEVICE int ahead(int p) {
    return Settings::kUnbroken ? p * kSpacing : 0;
  }

  DEVICE Site site(Index channel, int p) const {
    return {samples[p], channel, inners[Settings::kUnbroken ? 0 : p], true, ahead(p)};
  }

  // The byte offset in a staged chunk.
  DEVICE int target(int p) const {
    return Settings::kUnbroken ? targets[p] : (first + p * kSpacing) * sizeof(Chunk);
  }

  // Calls `write` with the byte offset of each of the thread's positions that is padding.
  template <class Write>
  DEVICE void for_padding(Write write) const {
    for (unsigned rest = padding; rest != 0; rest &= rest - 1) {
      write((first + ptx::lowest_bit(rest) * kSpacing) * sizeof(Chunk));
    }
  }

 private:
  // Where a tile stages whole rows of a contiguous plane, threads take its elements in memory order
  // and step over the padding as they write. A channel's loads then share one address register,
  // which makes them three times as cheap to issue. Surplus elements go to a spare position.
  DEVICE void follow_memory(const Args<Config>& args, const Tile& tile, Point origin) {
    const Tiling& tiling = args.tiling;
    const int rows = args.geometry.height.input_size;
    const int columns = args.geometry.width.input_size;
    const int pitch = tiling.row_pitch.value;
    const auto [row, column] = tiling.row_pitch.split(tile.position);
    const int y = row + origin.y;
    const int x = greater(0, lesser(column + int(origin.x), columns));
    const int start =
        lesser(y < 0 ? 0 : lesser(y, rows) * columns + x, rows * columns - kCount * kSpacing);
    const int end =
        lesser(tiling.staged_positions, int(tiling.plane_rows.value) * pitch - tile.position);
    inners[0] = start + first;
#pragma unroll
    for (int p = 0; p < kCount; ++p) {
      const int element = start + first + p * kSpacing;
      const auto [own_y, own_x] =
          Config::kRank == 1 ? Split<int>{0, element} : tiling.input_columns.split(element);
      const unsigned position =
          (own_y - int(origin.y)) * pitch + (own_x - int(origin.x)) - tile.position;
      targets[p] = (position < unsigned(end) ? position : tiling.staged_positions) * sizeof(Chunk);
    }
  }

  int first;
  unsigned padding = 0;  // A bit for each position.
  Index offsets[kCount];
  Index samples[kCount];
  Index inners[kCount];
  int targets[kCount];
};
