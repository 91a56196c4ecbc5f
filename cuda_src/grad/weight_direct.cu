// A weight's gradient on the plain arithmetic units: for float64, groups of very few channels, and
// cards before sm_80. kLanes lanes sum kTaps taps of one pair of channels over a part of the batch.
#include "grad/factors.cuh"

template <class Config>
struct Args {
  typename Config::Dense dense;
  typename Config::Shifted shifted;
  ARG Real* partials;  // As [part][dense channel][tap][shifted channel of the group].
  Numbering positions;
  Numbering filter;
  Divisor dense_channels;  // Of all groups.
  Divisor group_dense_channels;
  Divisor group_shifted_channels;
  Divisor tap_blocks;
  ARG Index taps;
  ARG Index parts;
  ARG Index part_length;
  ARG Index batch_positions;
  // For a bias: [part][dense channel], or [part][tap block][shifted channel].
  ARG Real* totals;
  ARG Index shifted_channels;  // Of all groups.
};

template <class Factor>
DEVICE Real value_at(const Factor& factor, Index sample, Index channel, Point point) {
  const InputPlace place = factor.locate(point);
  Real run[1];
  factor.finish(factor.load(sample, channel, place), sample, channel, place, run);
  return run[0];
}

template <class Config>
DEVICE void run(const Args<Config>& args) {
  constexpr int kRank = Config::Dense::kRank;
  constexpr int kLanes = Config::kLanes;
  constexpr int kTaps = Config::kTaps;
  constexpr int kTermsPerFlush = 64;
  const Index unit =
      Index(ptx::block_index()) * (Config::kThreads / kLanes) + ptx::thread_index() / kLanes;
  const auto [pairs, channel] = args.dense_channels.split(unit);
  const auto [blocks, in_group] = args.group_shifted_channels.split(pairs);
  const auto [part, tap_block] = args.tap_blocks.split(blocks);
  if (part >= args.parts) {
    return;
  }
  const Index group_channels = args.group_shifted_channels.value;
  const auto [group, dense_in_group] = args.group_dense_channels.split(channel);
  const Index shifted_channel = group * group_channels + in_group;
  Point taps[kTaps];
  CountedTaps<kRank> counted_taps;
#pragma unroll
  for (int t = 0; t < kTaps; ++t) {
    Index tap = lesser(tap_block * kTaps + t, args.taps - 1);
    taps[t] = args.filter.template take<kRank>(tap);
    if (tap_block * kTaps + t < args.taps) {
      counted_taps.set(t, args.shifted.geometry, taps[t]);
    }
  }

  const int lane = ptx::thread_index() % kLanes;
  const Index start = part * args.part_length;
  const Index end = start + lesser(args.part_length, args.batch_positions - start);
  Real sums[kTaps] = {};
  Real total = 0;
  for (Index position = start + lane; position < end;) {
    Real recent[kTaps] = {};
    Real recent_total = 0;
#pragma unroll 2
    for (int term = 0; term < kTermsPerFlush && position < end; ++term, position += kLanes) {
      Index sample = position;
      const Point point = args.positions.template take<kRank>(sample);
      const Real dense = value_at(args.dense, sample, channel, point);
      if constexpr (Config::kSumsDense) {
        recent_total += dense;
      }
      const unsigned counted = counted_taps.at(args.shifted.geometry, point);
#pragma unroll
      for (int t = 0; t < kTaps; ++t) {
        const Real shifted = value_at(args.shifted, sample, shifted_channel,
                                      reach(args.shifted.geometry, point, taps[t]));
        recent[t] += dense * shifted;
        if (Config::kSumsShifted && counted >> t & 1) {
          recent_total += shifted;
        }
      }
    }
    total += recent_total;
#pragma unroll
    for (int t = 0; t < kTaps; ++t) {
      sums[t] += recent[t];
    }
  }

  const long long filter = 1ll * part * args.dense_channels.value + channel;
#pragma unroll
  for (int t = 0; t < kTaps; ++t) {
    Real unused = 0;
    sum_pair<kLanes>(sums[t], unused);
    const Index tap = tap_block * kTaps + t;
    if (lane == 0 && tap < args.taps) {
      args.partials[(filter * args.taps + tap) * group_channels + in_group] = sums[t];
    }
  }
  if constexpr (kSumsForBias<Config>) {
    Real unused = 0;
    sum_pair<kLanes>(total, unused);
    if (Config::kSumsDense && lane == 0 && in_group == 0 && tap_block == 0) {
      args.totals[filter] = total;
    }
    if (Config::kSumsShifted && lane == 0 && dense_in_group == 0) {
      args.totals[1ll * blocks * args.shifted_channels + shifted_channel] = total;
    }
  }
}
