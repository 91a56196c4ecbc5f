// How the rolling kernel cuts the result into strips, one for each thread.
//
// A strip's rows and columns are as far apart as it takes for them to read the same inputs. With a
// dilation of 2 they are every other one, and two strips interleave. A signal is folded into rows.
#pragma once

#include "conv/shrink.cuh"

// Of a block: how many threads may differ only in their channels.
constexpr int kMostLanes = 32;

// A block's threads share their rows, and so all their branches.
struct Striping {
  ARG Index channels;  // Of the result.
  ARG Index rows;
  ARG int strip_rows;
  ARG int block_strips;
  Divisor lanes;
  Divisor channel_tiles;
  Divisor row_tiles;
  Divisor row_strips;  // Side by side in one plane.
  Divisor planes;
  Divisor row_spacing;
  Divisor column_spacing;
};

// Where the strip of this number starts, along an axis on which each has `length` results.
DEVICE Index start_of_strip(Index number, const Divisor& spacing, int length) {
  const auto [bunch, member] = spacing.split(number);
  return bunch * Index(spacing.value) * length + member;
}

template <class Config>
class Strip {
 public:
  Index block_channel;
  int block_channels;
  Index channel;
  Index sample;
  Phase phase;
  Index part;  // Of the sample's moments or totals.
  int rows;
  bool exists;

  DEVICE Strip(const Striping& striping, const Geometry& geometry, const Phases& phases)
      : striping(striping), geometry(geometry) {
    int block = ptx::block_index();
    phase = phases.take<Config>(geometry, block);
    const auto [place, channel_tile] = striping.channel_tiles.split(block);
    const auto [batch, row_tile] = striping.row_tiles.split(place);
    const auto [in_block, lane] = striping.lanes.split(ptx::thread_index());
    const Index tile_channels = Index(striping.lanes.value) * Config::kChannels;
    block_channel = channel_tile * tile_channels;
    block_channels = lesser(tile_channels, striping.channels - block_channel);
    channel = block_channel + lane * Config::kChannels;

    const auto [sheet, in_row] =
        striping.row_strips.split(Index(batch) * striping.block_strips + in_block);
    const auto [own_sample, own_plane] = striping.planes.split(sheet);
    sample = own_sample;
    plane = own_plane;
    across = in_row;
    first_row = start_of_strip(row_tile, striping.row_spacing, striping.strip_rows);
    const Index later_rows = striping.row_spacing.split(striping.rows - 1 - first_row).quotient;
    rows = lesser(later_rows + 1, Index(striping.strip_rows));
    const Index band = plane * Index(striping.row_tiles.value) + row_tile;
    part = phases.part<Config>(band * Index(striping.row_strips.value) + across, phase);
    exists = in_block < striping.block_strips && channel < striping.channels &&
             sample < geometry.samples;
  }

  DEVICE Point output(int row, int column) const {
    const Index y = first_row + row * Index(striping.row_spacing.value);
    const Index number = across + (Config::kRank == 1 ? y * Index(striping.row_strips.value) : 0);
    const Index x = start_of_strip(number, striping.column_spacing, Config::kColumns) +
                    column * Index(striping.column_spacing.value);
    return {Config::kRank == 3 ? plane : 0, Config::kRank == 1 ? 0 : y, x};
  }

  DEVICE Places<Config::kColumns> places(int row) const {
    Places<Config::kColumns> places;
#pragma unroll
    for (int p = 0; p < Config::kColumns; ++p) {
      const Point point = output(row, p);
      places.sample[p] = sample;
      places.inner[p] = output_inner(geometry, point, phase);
      places.valid[p] = point.x < geometry.width.output_size && phase.has<Config>(point);
    }
    return places;
  }

 private:
  const Striping& striping;
  const Geometry& geometry;
  Index plane;
  Index first_row;
  Index across;
};
