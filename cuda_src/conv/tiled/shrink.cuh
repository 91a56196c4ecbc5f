// A reduction's first step, taken in place of storing a patch. The convolution's own result then
// never reaches memory, and shapes/lines.cu reduces what does.
#pragma once

#include "conv/tiled/measure.cuh"
#include "shapes/reductions.cuh"

enum Shrinks { kNothing, kAllPositions, kSomeChannels };

// Of the values that `is_valid`.
template <Kind kKind, int kCount, class Value, class IsValid>
DEVICE Real total_of(Value value, IsValid is_valid) {
  Real total = neutral<kKind>();
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    total = combined<kKind>(total, is_valid(i) ? value(i) : neutral<kKind>());
  }
  if constexpr (kKind == kLogsumexp) {
    const Real shift = fmin(fmax(total, -kLargestReal), kLargestReal);  // inf - inf would be NaN.
    const auto power = [&](int i) { return quick_exponential(value(i) - shift); };
    return shift + log(total_of<kSum, kCount>(power, is_valid));
  } else {
    return total;
  }
}

// The warp's patches become one value for each channel, which is stored as inner index `part`.
template <class Config, Kind kKind, int kChannels, int kPositions>
DEVICE void shrink_positions(const View& out, const Real (&patch)[kChannels][kPositions],
                             const Places<kPositions>& places, Site part, Index channel_end) {
  static_assert(kKind != kLogsumexp);
#pragma unroll
  for (int c = 0; c < kChannels; ++c) {
    Real total[1] = {total_of<kKind, kPositions>([&](int p) { return patch[c][p]; },
                                                 [&](int p) { return places.valid[p]; })};
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      total[0] = combined<kKind>(total[0], ptx::shuffle_xor(total[0], distance));
    }
    const Site site = {part.sample, part.channel + c, part.inner};
    Config::Output::store_if(ptx::lane_index() == 0 && site.channel < channel_end, out,
                             Config::Output::address(out, site), total);
  }
}

// A patch's channels become one.
template <class Config, Kind kKind, int kChannels, int kPositions>
DEVICE void shrink_channels(const View& out, const Real (&patch)[kChannels][kPositions],
                            const Places<kPositions>& places, Index channel, Index channel_end) {
#pragma unroll
  for (int p = 0; p < kPositions; ++p) {
    const Real total[1] = {total_of<kKind, kChannels>(
        [&](int c) { return patch[c][p]; }, [&](int c) { return channel + c < channel_end; })};
    const Site site = {places.sample[p], channel / kChannels, places.inner[p], true,
                       places.ahead[p]};
    Config::Output::store_if(places.valid[p], out, Config::Output::address(out, site), total);
  }
}
