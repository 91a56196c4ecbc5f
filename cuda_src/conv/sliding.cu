// Convolution on the plain arithmetic units, for groups of few channels: depthwise layers, filter
// banks and image filters, which would leave a tensor core's product mostly empty.
//
// A block loads a box of x with its halo, and the weights for it, into shared memory. Each thread
// slides the filter over a patch of kChannels channels, kRows rows and four columns, so that an
// input in a register serves many products. The results leave through a second box.
#include "conv/boxes.cuh"

template <class Config>
struct Args {
  Geometry geometry;
  Phases phases;
  Source x;
  Filter filter;
  typename Config::Pre pre;
  Sink<Config> sink;
  Box inputs;
  Box outputs;
  ARG Index channels;      // Of the result.
  ARG int block_channels;  // Whole groups, or a divisor of one.
  ARG int block_rows;
  Divisor channel_tiles;
  Divisor column_tiles;
  Divisor row_tiles;
  Divisor plane_tiles;
  Divisor column_patches;  // Of a block.
  Divisor row_patches;
  Divisor group_channels;
  // A step is a window of kWindowRows rows of the filter, for one input channel.
  Divisor steps;
  Divisor row_steps;
  Divisor depth_steps;
  ARG int steps_per_flush;
  typename Config::Shrink shrink;
  Divisor plane_windows;  // Of a pool, in a block.
  Divisor row_windows;
  Divisor column_windows;
};

constexpr int kColumns = 4;

template <class Config>
using Sums = Real[Config::kChannels][Config::kRows][kColumns];

// Weights start shared memory, as [channel patch][step][row][column][channel].
template <class Config>
struct StepWeights {
  static constexpr int kCount = Config::kWindowRows * Config::kWindowColumns * Config::kChannels;
  static constexpr int kPitch = (kCount + 3) / 4 * 4;
};

// Reads whole quads. The compiler merges the reads of one quad, which is what reuses the inputs.
DEVICE Real element_of(const Quad* quads, int index) {
  const Quad quad = quads[index / 4];
  return quad.value[index % 4];
}

DEVICE Quad* quad_at(int offset) {
  return &shared_at<Quad>(0) + offset / 4u;
}

template <class Config>
DEVICE void load_weights(const Args<Config>& args, const Region& results) {
  using Step = StepWeights<Config>;
  const int count = results.channels / Config::kChannels * int(args.steps.value) * Step::kPitch;
#pragma unroll 2
  for (int index = ptx::thread_index(); index < count; index += Config::kThreads) {
    const int in_step = lesser(index % Step::kPitch, Step::kCount - 1);
    const int tap = in_step / Config::kChannels;
    const auto [patch, step] = args.steps.split(index / Step::kPitch);
    const auto [rest, row_step] = args.row_steps.split(step);
    const auto [in, z] = args.depth_steps.split(rest);
    const auto [group, out] = args.group_channels.split(
        results.first_channel + patch * Config::kChannels + in_step % Config::kChannels);
    const Point point = {z, row_step + tap / Config::kWindowColumns, tap % Config::kWindowColumns};
    const Filter& filter = args.filter;
    shared_at<Real>(index * sizeof(Real)) = to_real(static_cast<const typename Config::Weight*>(
        filter.data)[group * filter.group_stride + out * filter.out_stride + in * filter.in_stride +
                     tap_offset<Config>(filter, point, results.phase)]);
  }
}

template <class Config>
DEVICE void add_window(const Quad* inputs, int row_quads, const Quad* weights, Point taps,
                       Sums<Config>& sums) {
#pragma unroll
  for (int tap = 0; tap < Config::kWindowRows * Config::kWindowColumns; ++tap) {
    if (!has_tap<Config>(tap / Config::kWindowColumns, Config::kWindowRows, taps.y) ||
        !has_tap<Config>(tap % Config::kWindowColumns, Config::kWindowColumns, taps.x)) {
      continue;
    }
    const int down = tap / Config::kWindowColumns * Config::kRowDilation;
    const int right = tap % Config::kWindowColumns * Config::kColumnDilation + Config::kSkew;
#pragma unroll
    for (int i = 0; i < Config::kRows * kColumns; ++i) {
      const Quad* row = inputs + (i / kColumns * Config::kRowStride + down) * row_quads;
      const Real input = element_of(row, i % kColumns * Config::kColumnStride + right);
#pragma unroll
      for (int c = 0; c < Config::kChannels; ++c) {
        sums[c][i / kColumns][i % kColumns] +=
            input * element_of(weights, tap * Config::kChannels + c);
      }
    }
  }
}

template <class Config>
DEVICE void flush(Sums<Config>& recent, Sums<Config>& total) {
#pragma unroll
  for (int i = 0; i < Config::kChannels * Config::kRows * kColumns; ++i) {
    (&total[0][0][0])[i] += (&recent[0][0][0])[i];
    (&recent[0][0][0])[i] = 0;
  }
}

// A long sum is taken in two levels, so that rounding errors grow far slower than its terms.
template <class Config>
DEVICE void sum_patch(const Args<Config>& args, int inputs, int weights, Point taps,
                      Sums<Config>& sums) {
  const Box& box = args.inputs;
  const int row_pitch = box.row_pitch.value;
  Sums<Config> earlier = {};
  int until_flush = args.steps_per_flush;
#pragma unroll 1
  for (int step = 0; step < int(args.steps.value); ++step) {
    const auto [rest, row] = args.row_steps.split(step);
    const auto [in, z] = args.depth_steps.split(rest);
    if (Config::kUneven && (z >= taps.z || row >= taps.y)) {
      continue;
    }
    const int offset = in * box.channel_pitch +
                       z * int(args.geometry.depth.dilation) * box.plane_pitch +
                       row * Config::kRowDilation * row_pitch;
    add_window<Config>(quad_at(inputs + offset), row_pitch / 4,
                       quad_at(weights + step * StepWeights<Config>::kPitch), taps, sums);
    if (Config::kFlushes && --until_flush == 0) {
      flush<Config>(sums, earlier);
      until_flush = args.steps_per_flush;
    }
  }
  if constexpr (Config::kFlushes) {
    flush<Config>(earlier, sums);
  }
}

template <class Config>
DEVICE void convolve_box(const Args<Config>& args, const Region& results) {
  const int patches = results.channels / Config::kChannels * int(args.outputs.planes.value) *
                      int(args.row_patches.value) * int(args.column_patches.value);
  for (int index = ptx::thread_index(); index < patches; index += Config::kThreads) {
    const auto [line, column_patch] = args.column_patches.split(index);
    const auto [sheet, row_patch] = args.row_patches.split(line);
    const auto [channel_patch, plane] = args.outputs.planes.split(sheet);
    const int channel = channel_patch * Config::kChannels;
    const int row = row_patch * Config::kRows;
    const int column = column_patch * kColumns;

    const int inputs =
        args.inputs.offset(args.group_channels.split(channel).quotient * args.geometry.in_channels,
                           plane * args.geometry.depth.stride,
                           row * Config::kRowStride * int(args.inputs.row_pitch.value) +
                               column * Config::kColumnStride);
    const int weights = channel_patch * int(args.steps.value) * StepWeights<Config>::kPitch;
    alignas(Quad) Sums<Config> sums = {};
    sum_patch(args, inputs, weights, results.phase.taps, sums);
#pragma unroll
    for (int i = 0; i < Config::kChannels * Config::kRows; ++i) {
      const int position = (row + i % Config::kRows) * int(args.outputs.row_pitch.value) + column;
      *quad_at(args.outputs.offset(channel + i / Config::kRows, plane, position)) =
          reinterpret_cast<const Quad&>(sums[i / Config::kRows][i % Config::kRows]);
    }
  }
}

// In place of storing the box, which holds whole windows of a pool. A thread takes one at a time.
template <class Config>
DEVICE void pool_box(const Args<Config>& args, const Region& results) {
  using Pool = typename Config::ShrinkSettings;
  constexpr int kTaps = Pool::kPlanes * Pool::kRows * Pool::kColumns;
  const Geometry& geometry = args.geometry;
  const Point outputs = results.phase.outputs;
  const int count = results.channels * int(args.plane_windows.value) * int(args.row_windows.value) *
                    int(args.column_windows.value);
#pragma unroll 2
  for (int index = ptx::thread_index(); index < count; index += Config::kThreads) {
    const auto [line, column] = args.column_windows.split(index);
    const auto [sheet, row] = args.row_windows.split(line);
    const auto [in_block, plane] = args.plane_windows.split(sheet);
    const Index channel = results.first_channel + in_block;
    Places<kTaps> places;
    Real patch[1][kTaps];
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      const int z = plane * Pool::kPlanes + tap / Pool::kColumns / Pool::kRows;
      const int y = row * Pool::kRows + tap / Pool::kColumns % Pool::kRows;
      const int x = column * Pool::kColumns;
      const int start = args.outputs.offset(in_block, z, y * int(args.outputs.row_pitch.value) + x);
      patch[0][tap] = shared_element<Pool::kColumns>(start * sizeof(Real), tap % Pool::kColumns);
      const Point point = {results.origin.z + z, results.origin.y + y,
                           results.origin.x + x + tap % Pool::kColumns};
      places.sample[tap] = results.sample;
      places.inner[tap] = output_inner(geometry, point, results.phase);
      places.valid[tap] = point.z < outputs.z && point.y < outputs.y && point.x < outputs.x;
    }
    PatchStore<Config, 1, kTaps>(args.sink, places, channel, channel + 1)
        .template store<false>(patch);
    const Real total[1] = {
        total_of<Pool::kKind, kTaps>([&](int tap) { return patch[0][tap]; },
                                     [&](int tap) { return !Pool::kRagged || places.valid[tap]; })};
    const Point window = {results.origin.z / Pool::kPlanes + plane,
                          results.origin.y / Pool::kRows + row,
                          results.origin.x / Pool::kColumns + column};
    args.shrink.store(args.sink.out, total,
                      args.shrink.site_of(results.sample, channel, window, results.phase),
                      channel + 1);
  }
}

// The part of x that a block's results depend on. It starts kSkew columns early, on a whole run.
template <class Config>
DEVICE Region region_read_for(const Args<Config>& args, const Region& results) {
  const Geometry& geometry = args.geometry;
  const Index first_group = args.group_channels.split(results.first_channel).quotient;
  const int groups = args.group_channels.split(results.channels - 1).quotient + 1;
  const Point start = reach(geometry, results.origin, {0, 0, 0}, results.phase);
  return {results.sample,
          first_group * geometry.in_channels,
          groups * int(geometry.in_channels),
          {start.z, start.y, start.x - Config::kSkew}};
}

template <class Config>
DEVICE void run(const Args<Config>& args) {
  using Loads = typename Config::Loads;
  using Stores = typename Config::Stores;
  constexpr int kWarps = Config::kThreads / 32;
  int block = ptx::block_index();
  const Phase phase = args.phases.template take<Config>(args.geometry, block);
  const auto [place, channel_tile] = args.channel_tiles.split(block);
  const auto [line, column_tile] = args.column_tiles.split(place);
  const auto [sheet, row_tile] = args.row_tiles.split(line);
  const auto [sample, plane_tile] = args.plane_tiles.split(sheet);
  const Index first_channel = Index(channel_tile) * args.block_channels;
  const Region results = {
      sample,
      first_channel,
      int(lesser(Index(args.block_channels), args.channels - first_channel)),
      {plane_tile * Index(args.outputs.planes.value), Index(row_tile) * args.block_rows,
       column_tile * Index(args.outputs.row_pitch.value)},
      phase};
  const Region read = region_read_for(args, results);

  load_weights(args, results);
  for (int i = ptx::warp_index(); i < Loads::count(args.inputs, read.channels); i += kWarps) {
    load_box<Config>(Loads::at(args.inputs, i), args.geometry, args.x, args.pre, read);
  }
  ptx::sync_block();
  convolve_box(args, results);
  ptx::sync_block();
  if constexpr (kScopeOf<Config> == kWindows) {
    pool_box(args, results);
  } else {
    const Index tile =
        (plane_tile * args.row_tiles.value + row_tile) * args.column_tiles.value + column_tile;
    const Index first_part = args.phases.template part<Config>(tile, phase) *
                             args.outputs.planes.value * args.outputs.stretches.value;
    for (int i = ptx::warp_index(); i < Stores::count(args.outputs, results.channels);
         i += kWarps) {
      store_box(Stores::at(args.outputs, i), args.geometry, args.sink, results, first_part);
    }
  }
}
