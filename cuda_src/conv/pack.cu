// Rounds and reorders weights into the layout that the tiled kernel multiplies, described in
// windows.cuh. A thread makes one chunk. Channels and taps that do not exist become zeros.
#include "common/element.cuh"
#include "conv/windows.cuh"

template <class Config>
struct Args {
  Geometry geometry;
  Windows windows;
  Filter filter;
  ARG char* packed;
  Divisor slab_steps;
  Divisor window_slabs;
  Divisor tile_windows;
  Divisor group_tiles;
};

template <class Config>
DEVICE void run(const Args<Config>& args) {
  using Operands = typename Config::Operands;
  using Steps = StepLayout<Config>;
  static_assert(Config::kThreads * sizeof(Chunk) == Steps::kPlaneBytes, "one block, one step");

  const auto [slab_index, step] = args.slab_steps.split(ptx::block_index());
  const auto [window_index, slab] = args.window_slabs.split(slab_index);
  const auto [tile_index, window_in_tile] = args.tile_windows.split(window_index);
  const auto [group, tile] = args.group_tiles.split(tile_index);
  const Window window = args.windows.at(window_in_tile, args.geometry);

  const int row = ptx::thread_index() % kBlockChannels;
  const int half = ptx::thread_index() / kBlockChannels % 2;
  const int block = ptx::thread_index() / (2 * kBlockChannels);
  const int tap = Steps::kPairsTaps ? 2 * step + half : step / Steps::kPerTap;
  const int chunk = Steps::kPairsTaps ? 0 : step % Steps::kPerTap * 2 + half;
  const Index out = (Index(tile) * Config::kChannelBlocks + block) * kBlockChannels + row;
  const Index first_in = (Index(slab) * Config::kSlabChunks + chunk) * Operands::kChannels;

  float values[Operands::kChannels] = {};
  if (tap < window.rows * window.columns && out < args.geometry.out_channels) {
    const Point point = {
        window.first_tap.z,
        window.first_tap.y + tap / window.columns * Index(args.windows.height.phases.value),
        window.first_tap.x + tap % window.columns * Index(args.windows.width.phases.value)};
    const auto* weights = static_cast<const typename Config::Weight*>(args.filter.data) +
                          group * args.filter.group_stride + out * args.filter.out_stride +
                          tap_offset(args.filter, point);
#pragma unroll
    for (int i = 0; i < Operands::kChannels; ++i) {
      if (first_in + i < args.geometry.in_channels) {
        values[i] = to_real(weights[(first_in + i) * args.filter.in_stride]);
      }
    }
  }

  Chunk planes[Operands::kPlanes];
  Operands::template encode<Side::kWeight>(values, planes);
  Chunk* target = reinterpret_cast<Chunk*>(args.packed + 1ll * ptx::block_index() * Steps::kBytes);
#pragma unroll
  for (int plane = 0; plane < Operands::kPlanes; ++plane) {
    target[plane * Config::kThreads + ptx::thread_index()] = planes[plane];
  }
}
