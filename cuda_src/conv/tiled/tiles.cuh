// How the tiled kernel cuts up its output.
//
// The output is cut into strips of columns. A strip's rows, each widened by the columns that its
// taps reach, lie end to end on one axis of positions, plane after plane and sample after sample.
// On that axis every tap is a fixed shift. The widening leaves junk positions, which are multiplied
// like the others and never stored. A panel is the stretch of one sample, or of the whole batch,
// and a tile is a range of a panel's positions times a range of output channels.
#pragma once

#include "common/tensor_map.cuh"
#include "conv/shrink.cuh"
#include "conv/tiled/packing.cuh"
#include "ptx/cluster.cuh"

constexpr int kWarpgroup = 128;

struct Tiling {
  Divisor channel_tiles;  // Of all groups.
  Divisor group_tiles;
  Divisor strips;
  Divisor panel_tiles;
  Divisor row_pitch;
  Divisor plane_rows;
  Divisor sample_planes;
  Divisor strip_width;
  Divisor last_strip_width;
  Divisor output_rows;
  Divisor input_columns;
  Divisor cluster;  // Its blocks split one tile's sums, or else share their input.
  ARG int width;    // A warpgroup's positions, from kLeastWidth to kWidth in steps of 32.
  ARG int panel_planes;
  ARG int staged_positions;  // A tile's positions and those that its taps reach.
  ARG int count;
};

// A lap is some tiles in the first phase, then the same in the second, and so on. With a tile for
// each block, all do equal work however the phases differ, and find their input in L2 again. A
// block whose weights are resident keeps to its phase instead: there a lap has one tile of
// positions.
struct Laps {
  Divisor tiles;
  Divisor last_tiles;
  ARG int whole;  // So many come before that last one.
};

// Byte offsets in shared memory, which starts with the ring's barriers.
struct SharedLayout {
  ARG int epilogue;
  ARG int buffers;     // Of each warpgroup, in buffers.cuh.
  ARG int inbox;       // For split sums.
  ARG int weights;     // All of a channel tile's, if they are resident.
  ARG int ring;        // A slot holds a slab of input, then its weights unless they are resident.
  ARG int zeros;       // The partner of an odd tap, where taps are paired.
  ARG int slab_bytes;  // Of input.
  ARG int slot_bytes;
  Divisor slots;
};

// The group norm that a kernel with kNormalizes applies to its own sums.
struct HeldNorm {
  View weight;
  View bias;
  ARG Coefficients* table;  // With kLeavesTable: [sample][channel], without the weight and bias.
  ARG Real eps;
  Divisor group_channels;
  Divisor parts;
  ARG Index spread;  // Channel c is merged by part c * spread % parts.
};

// For pool.cuh.
struct TilePooling {
  ARG int step;       // From one warpgroup's first position to the next.
  ARG Index columns;  // Of the convolution's result.
};

// Each is filled only if the loader or the epilogue uses it.
struct TensorMaps {
  TensorMap input;
  TensorMap weights;
  TensorMap result;
  TensorMap operands[3];
};

struct NoMaps {
  ARG int none;
};

template <class Config>
struct Args {
  typename Config::Maps maps;
  Geometry geometry;
  Phases phases;
  Windows windows;
  Tiling tiling;
  Laps laps;
  SharedLayout shared;
  Source x;
  ARG const char* packed_weights;
  Packing packing;  // Instead, of one channel tile, if the block packs its own in kPackRounds.
  Bundle bundle;
  ARG int slabs_per_flush;
  typename Config::Pre pre;
  typename Config::Early early;  // The first steps of `post`, as far as they ignore the position.
  HeldNorm norm;
  Sink<Config> sink;
  typename Config::Shrink shrink;
  TilePooling pooling;
};

template <class Config>
DEVICE int width_of(const Args<Config>& args) {
  return Config::kLeastWidth == Config::kWidth ? Config::kWidth : args.tiling.width;
}

template <class Config>
DEVICE int step_of(const Args<Config>& args) {
  return kScopeOf<Config> == kWindows ? args.pooling.step : width_of(args);
}

template <class Config>
DEVICE bool is_paired(const Args<Config>& args) {
  return Config::Loader::kServesPairs && args.tiling.cluster.value == 2;
}

template <class Config>
DEVICE bool is_in_cluster(const Args<Config>& args) {
  return Config::kSplits || is_paired(args);
}

// With split sums it is also the block's last.
template <class Config>
DEVICE int first_tile(const Args<Config>& args) {
  const int block = ptx::block_index();
  return Config::kSplits ? args.tiling.cluster.split(block).quotient : block;
}

struct SlabRange {
  int first;
  int count;
};

// Those of each window that this block multiplies.
template <class Config>
DEVICE SlabRange own_slabs(const Args<Config>& args) {
  if constexpr (Config::kSplits) {
    const int count = args.tiling.cluster.split(args.windows.slabs).quotient;
    return {ptx::rank_in_cluster() * count, count};
  } else {
    return {0, args.windows.slabs};
  }
}

struct Tile {
  int channel_tile;  // Of all groups and phases.
  int group;
  Index channel;  // The first, within the group.
  Index column;   // The strip's first.
  Index panel;
  int position;  // The first, within the panel.
  int part;      // Numbers the panel's tiles in all strips and phases.
  Phase phase;
};

// Leaves in `index` the number of the tile within its phase.
template <class Config>
DEVICE Phase take_phase(const Args<Config>& args, int& index) {
  if constexpr (kHasPhases<Config>) {
    const Laps& laps = args.laps;
    const int lap = args.phases.count.split(laps.tiles.split(index).quotient).quotient;
    const int in_lap = index - lap * int(laps.tiles.value) * int(args.phases.count.value);
    const auto [number, tile] = (lap < laps.whole ? laps.tiles : laps.last_tiles).split(in_lap);
    index = lap * int(laps.tiles.value) + tile;
    return args.phases.template at<Config>(args.geometry, number);
  } else {
    return args.phases.template at<Config>(args.geometry, 0);
  }
}

// Tiles that run at the same time differ in channels first, so they share their input in L2, and
// then in strips, so that the two writers of a sector on a strip's edge meet in L2.
template <class Config>
DEVICE Tile tile_at(const Args<Config>& args, int index) {
  const Tiling& tiling = args.tiling;
  const Phase phase = take_phase(args, index);
  const auto [place, in_phase] = tiling.channel_tiles.split(index);
  const auto [group, tile_in_group] = tiling.group_tiles.split(in_phase);
  const int filter = args.phases.template part<Config>(group, phase);
  const auto [stretch, strip] = tiling.strips.split(place);
  const auto [panel, tile_in_panel] = tiling.panel_tiles.split(stretch);
  const int in_strips = tile_in_panel * int(tiling.strips.value) + strip;
  return {kHasPhases<Config> ? filter * int(tiling.group_tiles.value) + tile_in_group : in_phase,
          group,
          Index(tile_in_group) * (Config::kChannelBlocks * kBlockChannels),
          Index(strip) * Index(tiling.strip_width.value),
          panel,
          tile_in_panel * (Config::kPositionBlocks * step_of(args)),
          int(args.phases.template part<Config>(in_strips, phase)),
          phase};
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

// The outputs at a range of a tile's positions, numbered in order with the junk left out. Those
// that its phase lacks have a number, but are not valid.
template <class Config>
class Outputs {
 public:
  DEVICE Outputs(const Args<Config>& args, const Tile& tile, int offset, int positions)
      : args(args),
        tile(tile),
        columns(args.geometry.width.output_size - tile.column < Index(args.tiling.strip_width.value)
                    ? args.tiling.last_strip_width
                    : args.tiling.strip_width),
        first_position(tile.position + offset),
        first(count_before(first_position)),
        count(count_before(first_position + positions) - first) {}

  // Makes place p output `own + ahead`, and returns its position in the range (0 if not valid).
  template <int kPositions>
  DEVICE int locate(int own, int ahead, Places<kPositions>& places, int p, int phase = 0) const {
    const int index = own + ahead;
    const Tiling& tiling = args.tiling;
    constexpr bool kOneRow = Config::kRank == 1 && !Config::kSpansSamples;
    constexpr bool kOnePlane = Config::kRank < 3 && !Config::kSpansSamples;
    const auto [row, x] = kOneRow ? Split<int>{0, first + index} : columns.split(first + index);
    const auto [plane, y] = kOnePlane ? Split<int>{0, row} : tiling.output_rows.split(row);
    const auto [sample, z] =
        Config::kSpansSamples ? tiling.sample_planes.split(plane) : Split<int>{0, plane};
    const Index column = tile.column + x;
    places.valid[p] = index < count && tile.phase.has<Config>({z, y, column});
    if constexpr (Config::kBundle > 1) {
      const Bundle ends = args.bundle.of(tile.phase, args.geometry.width);
      places.valid[p] &= column > 0 || phase >= ends.first_phase;
      places.valid[p] &= column < tile.phase.outputs.x - 1 || phase < ends.phase_end;
    }
    places.sample[p] =
        Config::kSpansSamples ? lesser(Index(sample), args.geometry.samples - 1) : tile.panel;
    // Where outputs follow each other, a thread's stores differ by constants and share an address.
    places.inner[p] = Config::kUnbrokenOutput
                          ? tile.column + first + own
                          : output_inner(args.geometry, {z, y, column}, tile.phase) + phase;
    places.ahead[p] = Config::kUnbrokenOutput ? ahead : 0;
    const int position =
        (plane * int(tiling.plane_rows.value) + y) * int(tiling.row_pitch.value) + x;
    return places.valid[p] ? position - first_position : 0;
  }

  DEVICE int size() const {
    return count;
  }

 private:
  DEVICE int count_before(int position) const {
    const Tiling& tiling = args.tiling;
    const int rows = tiling.output_rows.value;
    const int width = columns.value;
    const auto [row, x] = tiling.row_pitch.split(position);
    const auto [plane, y] = tiling.plane_rows.split(row);
    const int before = (plane * rows + lesser(y, rows)) * width + (y < rows ? lesser(x, width) : 0);
    return lesser(before, tiling.panel_planes * rows * width);
  }

  const Args<Config>& args;
  const Tile& tile;
  const Divisor columns;
  const int first_position;
  const int first;
  const int count;
};

template <class Config>
DEVICE const char* weights_of(const Args<Config>& args, int channel_tile) {
  return args.packed_weights + channel_tile * args.windows.tile_bytes;
}
