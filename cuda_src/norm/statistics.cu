// First pass of a two-pass norm: the moments of each part of each channel.
#include "common/lane_group.cuh"
#include "norm/lines.cuh"
#include "steps/steps.cuh"

template <class Config>
struct Args {
  View x;
  typename Config::Pre pre;
  ARG Moments* partials;
  Lines<Config> lines;
};

template <class Config>
DEVICE void run(const Args<Config>& args) {
  constexpr int kChannels = Config::kAcrossChannels ? Config::kRun : 1;
  constexpr int kSpan = Config::kRun / kChannels;  // Positions of the line in one run.
  constexpr int kCount = Config::kRuns * kSpan;
  using Lanes = LaneGroup<Config::kLanes>;
  const Lines<Config>& lines = args.lines;

  const Part part = lines.own_part();
  const int round = lines.sharers() * kSpan;

  Moments totals[kChannels] = {};
  for (Index done = 0; done < lines.part_length; done += Config::kRuns * round) {
    const Index start = lines.start_of(part, done, Config::kRuns * round) + part.sharer * kSpan;
    Real values[kChannels][1][kCount];
    bool valid[kCount];
#pragma unroll
    for (int r = 0; r < Config::kRuns; ++r) {
      const Site site = lines.site(part, start + r * round);
      Real run[Config::kRun];
      Config::Input::load(args.x, site, run);
      args.pre.apply(site, run);
#pragma unroll
      for (int i = 0; i < Config::kRun; ++i) {
        values[i / kSpan][0][r * kSpan + i % kSpan] = run[i];
        valid[r * kSpan + i % kSpan] = site.wanted;
      }
    }
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      totals[c] = merge(totals[c], Lanes::template moments<Config::kCentred>(values[c], valid));
    }
  }

  if constexpr (Config::kAcrossChannels) {
    lines.merge_rows(part, totals, [](const Moments& a, const Moments& b) { return merge(a, b); });
  }
  if (!part.spare && part.sharer == 0) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      args.partials[lines.place(part) + c] = totals[c];
    }
  }
}
