// A block's totals of the channels of the factor that is summed for a bias, taken while its boxes
// are staged and before anything is rounded. They wait in rows in shared memory. Only one warp adds
// to each element, so the order is fixed.
#pragma once

#include "common/lane_group.cuh"
#include "grad/boxes.cuh"

template <class Config>
class BoxTotals {
 public:
  DEVICE BoxTotals(const Boxing<Config>& boxing, const WeightTile& tile, int start)
      : boxing(boxing), tile(tile), start(start), rota(place().member, place().members) {}

  DEVICE void clear(int row) const {
#pragma unroll 1
    for (int c = ptx::lane_index(); c < width(); c += 32) {
      total(row, c) = 0;
    }
  }

  DEVICE void start_box(Point dense_corner) {
    takes = rota.takes_step();
    first = dense_corner;
  }

  DEVICE bool takes_box() const {
    return takes;
  }

  // Whether a staged position belongs to this box and window, since others may stage it too.
  DEVICE bool counts(int position) const {
    return Config::kSumsDense || boxing.counts(tile, first, position);
  }

  // kLanes neighbouring lanes each have a term for the same kChunks chunks, which are kSpacing
  // apart.
  template <int kLanes, int kSpacing, int kChunks>
  DEVICE void add(int row, int first_chunk, const Real (&terms)[kChunks][4]) const {
    constexpr int kTerms = lesser(kLanes, 4 * (kChunks & -kChunks));
    using Lanes = LaneGroup<kLanes, 1, kTerms>;
    const int own = 4 * (first_chunk + Lanes::own_set() / 4 * kSpacing) + Lanes::own_set() % 4;
    ptx::sync_warp();
#pragma unroll
    for (int done = 0; done < 4 * kChunks; done += kTerms) {
      Real set[kTerms];
#pragma unroll
      for (int i = 0; i < kTerms; ++i) {
        set[i] = terms[(done + i) / 4][(done + i) % 4];
      }
      const Real sum = Lanes::sum(set);
      if (Lanes::leads()) {
        total(row, own + done * kSpacing) += sum;
      }
    }
  }

  DEVICE void store(int row, int rows, const Partials& partials) const {
    const Index channels = Config::kSumsDense ? boxing.dense.geometry.in_channels
                                              : boxing.shifted.geometry.in_channels;
    const Index channel = Config::kSumsDense ? tile.dense_channel : tile.shifted_channel;
    const int count = lesser(Index(width()), channels - channel);
    float* target = partials.totals_row(rota.row(place().rota, row, rows), tile.group, channels);
    ptx::sync_warp();
#pragma unroll 1
    for (int c = ptx::lane_index(); c < count; c += 32) {
      target[channel + c] = total(row, c);
    }
  }

 private:
  struct Place {
    int rota;
    int member;
    int members;
  };

  // Blocks share a dense box if they differ only in their taps and shifted channels, and a shifted
  // box if they differ only in their dense channels.
  DEVICE Place place() const {
    const Numbering& counts = boxing.windows;
    const int windows = counts.planes.value * counts.rows.value * counts.columns.value;
    const int neighbours = windows * boxing.shifted_tiles.value;
    const int block = ptx::block_index();
    if constexpr (Config::kSumsDense) {
      return {tile.part, block % neighbours, neighbours};
    } else {
      return {tile.part * windows + block % windows,
              boxing.dense_tiles.split(block / neighbours).remainder,
              int(boxing.dense_tiles.value)};
    }
  }

  DEVICE int width() const {
    return 4 * (Config::kSumsDense ? boxing.dense_box : boxing.shifted_box).chunks;
  }

  DEVICE Real& total(int row, int channel) const {
    return shared_at<Real>(start + (row * width() + channel) * sizeof(Real));
  }

  const Boxing<Config>& boxing;
  const WeightTile& tile;
  int start;
  Rota rota;
  bool takes = false;
  Point first = {};
};
