// What a warp's patches do across channels: the start of a reduction, or a whole softmax or norm.
#pragma once

#include "conv/tiled/measure.cuh"
#include "shapes/held_lines.cuh"

// A patch's channels become one.
template <class Config, int kChannels, int kPositions>
DEVICE void shrink_channels(const View& out, const Real (&patch)[kChannels][kPositions],
                            const Places<kPositions>& places, Index channel, Index channel_end) {
#pragma unroll
  for (int p = 0; p < kPositions; ++p) {
    const Real total[1] = {total_of<kKindOf<Config>, kChannels>(
        [&](int c) { return patch[c][p]; },
        [&](int c) { return Config::kWholePatches || channel + c < channel_end; })};
    const Site site = {places.sample[p], channel / kChannels, places.inner[p], true,
                       places.ahead[p]};
    Config::Output::store_if(places.valid[p], out, Config::Output::address(out, site), total);
  }
}

// The threads that hold all channels of some positions: kLanes neighbours in each of the crew's
// warps. A warp posts its totals after its buffer, as [turn][lanes][position].
template <class Config, int kLanes>
struct ChannelSharers {
  using Settings = typename Config::EpilogueSettings;
  static constexpr int kWarps = Settings::kChannelWarps;

  const Args<Config>& args;

  template <Kind kKind, int kPositions>
  DEVICE void merge(Real (&totals)[kPositions], int turn) const {
#pragma unroll
    for (Real& total : totals) {
      total = total_of_lanes<kKind, kLanes>(total);
    }
    if constexpr (kWarps > 1) {
      const int warp = ptx::warp_index() - kWarpgroup / 32;
      const int crew = Config::kChannelBlocks == 2 ? 0 : warp / 4;
      const int first_warp = crew * (Config::kStaggers ? 6 : 4);
      const auto posted = [&](int of_warp) -> Real(&)[kPositions] {
        struct alignas(lesser(16, 4 * kPositions)) Post {
          Real totals[kPositions];
        };
        using Posts = Post[kMostTurns][32 / kLanes];
        const int end = args.shared.epilogue + (of_warp + 1) * Settings::kTransposeBytes;
        return shared_at<Posts>(end - sizeof(Posts))[turn][ptx::lane_index() / kLanes].totals;
      };
#pragma unroll
      for (int p = 0; p < kPositions; ++p) {
        if (ptx::lane_index() % kLanes == 0) {
          posted(warp)[p] = totals[p];
        }
      }
      ptx::sync_warps(crew, kWarps);
#pragma unroll
      for (int p = 0; p < kPositions; ++p) {
        totals[p] = total_of<kKind, kWarps>(
            [&](int other) { return posted(first_warp + other)[p]; }, [](int) { return true; });
      }
    }
  }
};

template <int kLanes, class Config, int kChannels, int kPositions>
DEVICE void rescale_channels(const Args<Config>& args, Real (&patch)[kChannels][kPositions],
                             Index channel) {
  const Index channels = args.geometry.out_channels / Config::kBundle;
  bool exists[kChannels];
#pragma unroll
  for (int c = 0; c < kChannels; ++c) {
    exists[c] = Config::kWholePatches || channel + c < channels;
#pragma unroll
    for (Real& value : patch[c]) {
      value = exists[c] ? value : -infinity();
    }
  }
  using Sharers = ChannelSharers<Config, kLanes>;
  const Sharers sharers = {args};
  HeldLines<kChannels, kPositions, Sharers>(patch, exists, sharers)
      .template rescale<kKindOf<Config>>(channels, args.shrink.eps);
}
