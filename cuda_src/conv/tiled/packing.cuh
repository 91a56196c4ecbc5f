// Rounds and reorders weights into the layout that the tiled kernel multiplies, described in
// windows.cuh. Channels and taps that do not exist become zeros.
#pragma once

#include "common/element.cuh"
#include "conv/tiled/windows.cuh"
#include "ptx/memory.cuh"

struct Packing {
  Filter filter;
  ARG Index bundle_stride;  // From one phase's taps to the next one's.
  Divisor half_steps;       // Twice the steps of a slab.
  Divisor window_slabs;
  Divisor tile_windows;
  Divisor group_tiles;
  ARG Index chunks;  // Of one limb.
};

// Makes one chunk of the slabs from `first_slab`. Neighbouring indices are two output channels,
// which fill a sector of `packed`, and then taps, which are neighbours in most filters.
template <class Config>
DEVICE void pack_chunk(const Packing& packing, const Geometry& geometry, const Phases& phases,
                       const Windows& windows, Index first_slab, Index index, char* packed) {
  using Operands = typename Config::Operands;
  using Steps = StepLayout<Config>;
  constexpr int kPairs = Config::kChannelBlocks * kBlockChannels / 2;

  const auto [pair, half_step] = packing.half_steps.split(index / 2);
  const int row = pair % kPairs * 2 + index % 2;
  const int step = half_step / 2;
  const int half = half_step % 2;
  const auto [window_index, slab] = packing.window_slabs.split(first_slab + pair / kPairs);
  const auto [tile_index, window_in_tile] = packing.tile_windows.split(window_index);
  auto [group, tile] = packing.group_tiles.split(tile_index);
  const Phase of_tile = phases.take<Config>(geometry, group);
  const bool has_window =
      !Config::kUneven || window_in_tile < windows.count_for<Config>(geometry, of_tile.taps);
  const Window window = windows.at<Config>(has_window ? window_in_tile : 0, geometry, of_tile.taps);

  const int tap = Steps::kPairsTaps ? half_step : step / Steps::kPerTap;
  const int chunk = Steps::kPairsTaps ? 0 : step % Steps::kPerTap * 2 + half;
  const Index out = Config::kStaggers ? row % (kBlockChannels / 2) : tile * 2 * kPairs + row;
  const Index first_in = (slab * Config::kSlabChunks + chunk) * Operands::kChannels;
  const Point point = windows.tap_of(window, tap / window.columns, tap % window.columns);
  const Filter& filter = packing.filter;
  const auto [channel, phase] = unbundled<Config>(geometry, out);
  const Index start = group * filter.group_stride + channel * filter.out_stride +
                      phase / Config::kPhaseSpacing * packing.bundle_stride +
                      tap_offset<Config>(filter, point, of_tile);
  const bool lacks_tap =
      (kHasShortPhases<Config> && point.x == 0 && phase >= Config::kLongPhases) ||
      is_empty_phase<Config>(phase);
  // Only the store is under a branch, so that the loads of successive calls overlap.
  const bool needed =
      index < packing.chunks && has_window && (!Steps::kTight || step < Steps::count(window));
  const bool exists =
      needed && tap < window.rows * window.columns && out < geometry.out_channels && !lacks_tap;

  float values[Operands::kChannels];
#pragma unroll
  for (int i = 0; i < Operands::kChannels; ++i) {
    using Weight = typename Config::Weight;
    const Weight* weight =
        static_cast<const Weight*>(filter.data) + (start + (first_in + i) * filter.in_stride);
    const bool wanted = exists && first_in + i < geometry.in_channels;
    values[i] = to_real(bit_cast<Weight>(ptx::load_operand<sizeof(Weight)>(weight, wanted)));
  }

  Chunk limbs[Operands::kLimbs];
  Operands::template encode<Side::kWeight>(values, limbs);
  const int in_step = row / kBlockChannels * kWeightBlockBytes +
                      (half * kBlockChannels + row % kBlockChannels) * sizeof(Chunk);
  long long slab_start = 1ll * (pair / kPairs) * windows.slab_bytes;
  if constexpr (Steps::kTight) {
    slab_start = tile_index * windows.tile_bytes +
                 Steps::slab_start(windows, of_tile.taps, window, window_in_tile, slab);
  }
  char* target = packed + slab_start + step * Steps::kBytes + in_step;
#pragma unroll
  for (int limb = 0; limb < Operands::kLimbs; ++limb) {
    if (needed) {
      *reinterpret_cast<Chunk*>(target + limb * Steps::kLimbBytes) = limbs[limb];
    }
  }
}
