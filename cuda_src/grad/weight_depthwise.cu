// A depthwise weight's gradient on the plain arithmetic units, with the channels last.
//
// A thread sums a window of kTaps taps along a row, for a run of channels. It takes kColumns
// columns at a time, which share their loads, and walks down the rows. The threads beside it have
// the next channels, and then the filter's other windows, which find their rows in L1.
//
// A strip's columns are as far apart as it takes for them to read the same inputs.
#include "grad/factors.cuh"

template <class Config>
struct Args {
  typename Config::Dense dense;
  typename Config::Shifted shifted;
  ARG float* partials;  // As [part][tap][channel].
  // From a thread's index.
  Divisor lanes;
  Numbering windows;
  Divisor channel_tiles;
  ARG Index channels;
  ARG int parts;
  // From a stretch's index. It is one row of a strip.
  Divisor rows;
  Divisor strips;
  Divisor planes;
  Divisor spacing;
  ARG Index part_length;
  ARG Index stretches;
};

// Evenly spaced columns of one row. Those outside are zero.
template <class Factor, int kCount>
class Columns {
 public:
  DEVICE Columns(const Factor& factor, Index sample, Index channel, Point first, Index step)
      : factor(factor), first(first.x), step(step) {
    const Axis& width = factor.geometry.width;
    const InputPlace row = factor.locate({first.z, first.y, 0});
    end = row.inside ? width.input_size : 0;
    const Index stride = row.inside ? step * width.input_stride : 0;
    const auto* start = factor.address(sample, channel, row.offset + first.x * width.input_stride);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      raw[i] = ptx::load_stream<sizeof(raw[i])>(ptx::stepped(start, i, stride), has(i));
    }
  }

  DEVICE bool has(int column) const {
    const Index x = first + column * step;
    if constexpr (sizeof(Index) == 4) {
      return unsigned(x) < unsigned(end);
    }
    return x >= 0 && x < end;
  }

  DEVICE void get(int column, float (&run)[Factor::kRun]) const {
    factor.finish(raw[column], 0, 0, {decltype(factor.pre)::kEmpty || has(column), 0, 0}, run);
  }

 private:
  const Factor& factor;
  Index first;
  Index step;
  Index end;
  typename Factor::Raw raw[kCount];
};

template <class Config, int kRun>
DEVICE void add_stretch(const Args<Config>& args, Index stretch, Index channel, Point tap,
                        Pack<float, kRun> (&sums)[Config::kTaps]) {
  constexpr int kSpan = (Config::kColumns - 1) * Config::kStride + Config::kTaps;
  const auto [strips, y] = args.rows.split(stretch);
  const auto [planes, strip] = args.strips.split(strips);
  const auto [sample, z] = args.planes.split(planes);
  const auto [bunch, member] = args.spacing.split(strip);
  const Index spacing = args.spacing.value;
  const Point first = {z, y, bunch * spacing * Config::kColumns + member};
  const Geometry& geometry = args.shifted.geometry;
  const Columns<typename Config::Dense, Config::kColumns> dense(args.dense, sample, channel, first,
                                                                spacing);
  const Columns<typename Config::Shifted, kSpan> shifted(
      args.shifted, sample, channel, reach(geometry, first, tap), geometry.width.dilation);

  float inputs[kSpan][kRun];
#pragma unroll
  for (int p = 0; p < Config::kColumns; ++p) {
    // Past the row's end the dense factor is zero, but that would not mask a NaN.
    if (!dense.has(p)) {
      return;
    }
    float factors[kRun];
    dense.get(p, factors);
#pragma unroll
    for (int t = 0; t < Config::kTaps; ++t) {
      const int column = p * Config::kStride + t;
      if (p == 0 || t >= Config::kTaps - Config::kStride) {
        shifted.get(column, inputs[column]);
      }
#pragma unroll
      for (int c = 0; c < kRun; ++c) {
        sums[t].element[c] += factors[c] * inputs[column][c];
      }
    }
  }
}

template <class Config>
DEVICE void run(const Args<Config>& args) {
  constexpr int kRun = Config::Dense::kRun;
  auto [rest, lane] =
      args.lanes.split(Index(ptx::block_index()) * Config::kThreads + ptx::thread_index());
  Point tap = args.windows.template take<Config::Dense::kRank>(rest);
  tap.x *= Config::kTaps;
  const auto [part, channel_tile] = args.channel_tiles.split(rest);
  const Index channel = (channel_tile * Index(args.lanes.value) + lane) * kRun;
  if ((Config::kStartsEarly && !ptx::take_turn()) || part >= args.parts ||
      channel >= args.channels) {
    return;
  }

  Pack<float, kRun> sums[Config::kTaps] = {};
  const Index start = part * args.part_length;
  const Index end = start + lesser(args.part_length, args.stretches - start);
#pragma unroll 1
  for (Index stretch = start; stretch < end; ++stretch) {
    add_stretch(args, stretch, channel, tap, sums);
  }

  const Geometry& geometry = args.shifted.geometry;
  const long long row = (1ll * part * geometry.depth.taps + tap.z) * geometry.height.taps + tap.y;
  float* target = args.partials + (row * geometry.width.taps + tap.x) * args.channels + channel;
#pragma unroll
  for (int t = 0; t < Config::kTaps; ++t) {
    if (tap.x + t < geometry.width.taps) {
      using Run = Bits<sizeof(sums[t])>;
      *reinterpret_cast<Run*>(target + 1ll * t * args.channels) = bit_cast<Run>(sums[t]);
    }
  }
}
