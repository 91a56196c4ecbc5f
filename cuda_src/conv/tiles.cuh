// How the tiled kernel cuts up its output.
//
// The output is cut into strips of columns. A strip's rows, each widened by the columns that its
// taps reach, lie end to end on one axis of positions, plane after plane and sample after sample.
// On that axis every tap is a fixed shift. The widening leaves junk positions, which are multiplied
// like the others and never stored. A panel is the stretch of one sample, or of the whole batch,
// and a tile is a range of a panel's positions times a range of output channels.
#pragma once

#include "conv/patch.cuh"
#include "conv/windows.cuh"

constexpr int kWarpgroup = 128;

struct Tiling {
  Divisor channel_tiles;  // Of all groups.
  Divisor group_tiles;
  Divisor strips;
  Divisor panel_tiles;
  Divisor row_pitch;
  Divisor plane_rows;
  Divisor sample_planes;
  ARG int strip_width;
  ARG int staged_positions;  // A tile's positions and those that its taps reach.
  ARG int count;
};

// Byte offsets in shared memory, which starts with the ring's barriers.
struct SharedLayout {
  ARG int transposes;  // A buffer for each multiplying warp.
  ARG int weights;     // All of a channel tile's, if they are resident.
  ARG int ring;        // A slot holds a slab of input, then its weights unless they are resident.
  ARG int zeros;       // The partner of an odd tap, where taps are paired.
  ARG int slot_bytes;
  ARG int slots;
};

template <class Config>
struct Args {
  Geometry geometry;
  Windows windows;
  Tiling tiling;
  SharedLayout shared;
  Source x;
  ARG const char* packed_weights;
  ARG int slabs_per_flush;
  typename Config::Pre pre;
  typename Config::Early early;  // The first steps of `post`, as far as they ignore the position.
  Sink<Config> sink;
};

struct Tile {
  int channel_tile;
  int group;
  Index channel;  // The first, within the group.
  Index column;   // The strip's first.
  Index panel;
  int position;  // The first, within the panel.
  int part;      // Numbers the panel's tiles in all strips.
};

// Tiles that run at the same time differ in channels first, so they share their input in L2, and
// then in strips, so that the two writers of a sector on a strip's edge meet in L2.
template <class Config>
DEVICE Tile tile_at(const Tiling& tiling, int index) {
  const auto [place, channel_tile] = tiling.channel_tiles.split(index);
  const auto [group, tile_in_group] = tiling.group_tiles.split(channel_tile);
  const auto [stretch, strip] = tiling.strips.split(place);
  const auto [panel, tile_in_panel] = tiling.panel_tiles.split(stretch);
  return {channel_tile,
          group,
          Index(tile_in_group) * (Config::kChannelBlocks * kBlockChannels),
          Index(strip) * tiling.strip_width,
          panel,
          tile_in_panel * (Config::kPositionBlocks * Config::kWidth),
          tile_in_panel * int(tiling.strips.value) + strip};
}

// A position, taken apart. `point.x` counts from the strip's first column.
struct Coordinates {
  Index sample;
  Point point;
  bool in_panel;
};

template <class Config>
DEVICE Coordinates coordinates_of(const Args<Config>& args, const Tile& tile, int offset) {
  const Tiling& tiling = args.tiling;
  Point point = {0, 0, 0};
  int rest = tile.position + offset;
  const auto take = [&](const Divisor& size, Index& coordinate) {
    const auto [outer, index] = size.split(rest);
    coordinate = index;
    rest = outer;
  };
  take(tiling.row_pitch, point.x);
  if constexpr (Config::kRank >= 2) {
    take(tiling.plane_rows, point.y);
  }
  if constexpr (Config::kRank >= 3) {
    take(tiling.sample_planes, point.z);
  }
  if constexpr (Config::kSpansSamples) {
    return {rest, point, rest < args.geometry.samples};
  } else {
    return {tile.panel, point, rest == 0};
  }
}

// A slab of staged input is [plane][chunk][position].
template <class Config>
struct SlabLayout {
  static constexpr int kChunkBytes = Config::kChunkPitch * sizeof(Chunk);
  static constexpr int kPlaneBytes = Config::kSlabChunks * kChunkBytes;
  static constexpr int kBytes = Config::Operands::kPlanes * kPlaneBytes;
};

template <class Config>
DEVICE const char* weights_of(const Args<Config>& args, int channel_tile) {
  const Windows& windows = args.windows;
  return args.packed_weights +
         1ll * channel_tile * windows.count * windows.slabs * windows.slab_bytes;
}
