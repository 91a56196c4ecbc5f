// First pass of a two-pass norm: the moments of each part of each channel.
//
// A set is one sample, or the whole batch when kPooled. A channel's elements in a set form a line,
// which is cut into parts. Lanes run along the line, or, when kAcrossChannels, each thread walks
// down the line of its own few channels.
#include "common/moments.cuh"
#include "common/steps.cuh"

template <class Config>
struct Args {
  View x;
  typename Config::Pre pre;
  ARG Moments* partials;  // [set][part][channel]
  ARG Index sets;
  ARG Index channels;
  ARG Index line_length;
  ARG Index part_length;
  Divisor parts;
  Divisor channel_runs;
  Divisor inner;
};

struct Part {
  Index set;
  Index index;
  Index channel;
};

// Neighbouring threads take parts that are neighbours in memory.
template <class Config>
DEVICE Part own_part(const Args<Config>& args) {
  const Index unit = Index(ptx::block_index()) * (Config::kThreads / Config::kLanes) +
                     ptx::thread_index() / Config::kLanes;
  if constexpr (Config::kAcrossChannels) {
    const auto [rest, channel_run] = args.channel_runs.split(unit);
    const auto [set, index] = args.parts.split(rest);
    return {set, index, channel_run * Config::kRun};
  } else {
    const auto [rest, index] = args.parts.split(unit);
    const auto [set, channel] = args.channel_runs.split(rest);
    return {set, index, channel};
  }
}

template <class Config>
DEVICE Site site_in_line(const Args<Config>& args, const Part& part, Index position) {
  if constexpr (Config::kPooled) {
    const auto [sample, inner] = args.inner.split(position);
    return {sample, part.channel, inner};
  } else {
    return {part.set, part.channel, position};
  }
}

template <class Config>
DEVICE void run(const Args<Config>& args) {
  constexpr int kChannels = Config::kAcrossChannels ? Config::kRun : 1;
  constexpr int kSpan = Config::kRun / kChannels;  // Positions of the line in one run.
  constexpr int kCount = Config::kRuns * kSpan;
  using Lanes = LaneGroup<Config::kLanes>;

  // Spare threads of the last block repeat the last set, so that every shuffle has its partners.
  Part part = own_part(args);
  const bool spare = part.set >= args.sets;
  part.set = lesser(part.set, args.sets - 1);
  const Index start = part.index * args.part_length;
  const Index lane_start = start + ptx::thread_index() % Config::kLanes * kSpan;

  Moments totals[kChannels] = {};
  for (Index done = 0; done < args.part_length; done += Config::kLanes * kCount) {
    Real values[kChannels][1][kCount];
    bool valid[kCount];
#pragma unroll
    for (int r = 0; r < Config::kRuns; ++r) {
      const Index position = lane_start + done + r * Config::kLanes * kSpan;
      const bool inside = position < args.line_length;
      Site site = site_in_line(args, part, Config::kPooled && !inside ? start : position);
      site.wanted = inside;
      Real run[Config::kRun];
      Config::Input::load(args.x, site, run);
      args.pre.apply(site, run);
#pragma unroll
      for (int i = 0; i < Config::kRun; ++i) {
        values[i / kSpan][0][r * kSpan + i % kSpan] = run[i];
        valid[r * kSpan + i % kSpan] = inside;
      }
    }
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      totals[c] = merge(totals[c], Lanes::template moments<Config::kCentred>(values[c], valid));
    }
  }

  if (!spare && Lanes::leads()) {
    const long long row = part.set * args.parts.value + part.index;
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      args.partials[row * args.channels + part.channel + c] = totals[c];
    }
  }
}
