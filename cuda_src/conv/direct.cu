// Convolution on the plain arithmetic units, for what tensor cores do not serve: float64, groups of
// very few channels, and cards before sm_80.
//
// A warp takes kChannels channels at 32 * kPositions neighbouring positions of one sample.
#include "conv/patch.cuh"
#include "conv/phases.cuh"

template <class Config>
struct Args {
  Geometry geometry;
  Phases phases;
  Source x;
  Filter filter;
  typename Config::Pre pre;
  Sink<Config> sink;
  ARG Index positions;     // Of one sample.
  Divisor channel_blocks;  // Of one group.
  Divisor position_blocks;
  Divisor groups;
  Divisor output_width;
  Divisor output_height;
};

// A sum in two levels, so that rounding errors grow far slower than the number of terms.
template <int kChannels, int kPositions>
struct Sums {
  static constexpr int kTermsPerFlush = 128;

  Real total[kChannels][kPositions] = {};
  Real recent[kChannels][kPositions] = {};
  int terms = 0;

  DEVICE void add(const Real (&weights)[kChannels], const Real (&inputs)[kPositions]) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
#pragma unroll
      for (int p = 0; p < kPositions; ++p) {
        recent[c][p] += weights[c] * inputs[p];
      }
    }
    if (++terms == kTermsPerFlush) {
      flush();
    }
  }

  DEVICE void flush() {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
#pragma unroll
      for (int p = 0; p < kPositions; ++p) {
        total[c][p] += recent[c][p];
        recent[c][p] = 0;
      }
    }
    terms = 0;
  }
};

struct Assignment {
  Index sample;
  Index group;
  Index position_block;
  Index channel;  // Within the group.
  Phase phase;
};

template <class Config>
DEVICE void add_tap(const Args<Config>& args, const Assignment& own,
                    const Point (&outputs)[Config::kPositions], Point tap,
                    Sums<Config::kChannels, Config::kPositions>& sums) {
  using Input = typename Config::Input;
  using Weight = typename Config::Weight;
  const Geometry& geometry = args.geometry;
  InputPlace places[Config::kPositions];
#pragma unroll
  for (int p = 0; p < Config::kPositions; ++p) {
    places[p] = locate_input<Config>(geometry, reach(geometry, outputs[p], tap, own.phase));
  }
  const Input* sample = static_cast<const Input*>(args.x.data) + own.sample * args.x.sample_stride;
  const Weight* filter = static_cast<const Weight*>(args.filter.data) +
                         own.group * args.filter.group_stride +
                         tap_offset<Config>(args.filter, tap, own.phase);

  for (Index in = 0; in < geometry.in_channels; ++in) {
    const Index channel = own.group * geometry.in_channels + in;
    Real inputs[Config::kPositions];
#pragma unroll
    for (int p = 0; p < Config::kPositions; ++p) {
      const Index offset = places[p].inside ? places[p].offset : 0;
      Real value[1] = {to_real(sample[channel * args.x.channel_stride + offset])};
      args.pre.apply({own.sample, channel, places[p].inner}, value);
      inputs[p] = places[p].inside ? value[0] : 0;
    }
    Real weights[Config::kChannels];
#pragma unroll
    for (int c = 0; c < Config::kChannels; ++c) {
      const Index out = lesser(own.channel + c, geometry.out_channels - 1);
      weights[c] = to_real(filter[out * args.filter.out_stride + in * args.filter.in_stride]);
    }
    sums.add(weights, inputs);
  }
}

template <class Config>
DEVICE void run(const Args<Config>& args) {
  const Geometry& geometry = args.geometry;
  Index warp = Index(ptx::block_index()) * (Config::kThreads / 32) + ptx::warp_index();
  const Phase phase = args.phases.template take<Config>(geometry, warp);
  const auto [stretch, channel_block] = args.channel_blocks.split(warp);
  const auto [sample_group, position_block] = args.position_blocks.split(stretch);
  const auto [sample, group] = args.groups.split(sample_group);
  if (sample >= geometry.samples) {
    return;
  }
  const Assignment own = {sample, group, position_block, channel_block * Config::kChannels, phase};

  Point outputs[Config::kPositions];
  Places<Config::kPositions> places;
#pragma unroll
  for (int p = 0; p < Config::kPositions; ++p) {
    const Index position = (position_block * Config::kPositions + p) * 32 + ptx::lane_index();
    const auto [row, x] = args.output_width.split(lesser(position, args.positions - 1));
    const auto [z, y] = args.output_height.split(row);
    outputs[p] = {z, y, x};
    places.sample[p] = sample;
    places.inner[p] = output_inner(geometry, outputs[p], phase);
    places.valid[p] = position < args.positions && phase.has<Config>(outputs[p]);
  }

  Sums<Config::kChannels, Config::kPositions> sums;
  for (Index z = 0; z < phase.taps.z; ++z) {
    for (Index y = 0; y < phase.taps.y; ++y) {
      for (Index x = 0; x < phase.taps.x; ++x) {
        add_tap(args, own, outputs, {z, y, x}, sums);
      }
    }
  }
  sums.flush();

  const Index channel = group * geometry.out_channels + own.channel;
  const Index channel_end = (group + 1) * geometry.out_channels;
  const Index part = args.phases.template part<Config>(position_block, phase);
  TermSums<Config::kChannels> terms;
  PatchStore<Config, Config::kChannels, Config::kPositions>(args.sink, places, channel, channel_end)
      .store(sums.total, &terms);
  if constexpr (Config::kSums) {
    terms.template leave<32>(args.sink.partials, sample, part, channel, channel_end);
  }
  if constexpr (Config::kMeasures) {
    using Lanes = LaneGroup<32, 1, Config::kChannels>;
    const Moments moments = moments_of_patch<Config, Lanes>(sums.total, places);
    if (Lanes::leads() && channel + Lanes::own_set() < channel_end) {
      args.sink.partials.at(sample, part, channel + Lanes::own_set()) = moments;
    }
  }
}
