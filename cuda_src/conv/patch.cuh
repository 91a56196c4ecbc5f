// The way out of every convolution kernel: `post`, the store, and the moments for a norm after it.
#pragma once

#include "common/moments.cuh"
#include "common/steps.cuh"

// Moments go to row first_part + panel * panel_parts + part of a [row][channel] array.
struct Partials {
  ARG Moments* data;
  ARG Index channels;
  ARG long long first_part;
  ARG long long panel_parts;

  DEVICE Moments& at(Index panel, Index part, Index channel) const {
    return data[(first_part + panel * panel_parts + part) * channels + channel];
  }
};

template <class Config>
struct Sink {
  View out;
  typename Config::Post post;
  Partials partials;
};

// The positions of a patch. One that is not valid still names a site that exists.
template <int kPositions>
struct Places {
  Index sample[kPositions];
  Index inner[kPositions];
  bool valid[kPositions];
};

// Finishes one thread's sums for kChannels channels from `channel`, less those from `channel_end`.
// Leaves the stored values in `patch`.
template <class Config, int kChannels, int kPositions>
DEVICE void store_patch(const Sink<Config>& sink, Real (&patch)[kChannels][kPositions],
                        const Places<kPositions>& places, Index channel, Index channel_end) {
  constexpr int kRun = Config::kOutputRun;
  using Output = typename Config::Output;
  Real runs[kChannels / kRun][kPositions][kRun];

  // All operands are requested before the first store, so their latencies overlap.
#pragma unroll
  for (int c = 0; c < kChannels; c += kRun) {
    const Index existing = lesser(channel + c, channel_end - kRun);
#pragma unroll
    for (int p = 0; p < kPositions; ++p) {
      Real(&run)[kRun] = runs[c / kRun][p];
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        run[i] = patch[c + i][p];
      }
      sink.post.apply({places.sample[p], existing, places.inner[p]}, run);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        patch[c + i][p] = to_real(from_real<typename Output::Element>(run[i]));
      }
    }
  }
#pragma unroll
  for (int c = 0; c < kChannels; c += kRun) {
#pragma unroll
    for (int p = 0; p < kPositions; ++p) {
      auto* target = Output::address(sink.out, {places.sample[p], channel + c, places.inner[p]});
      const bool exists = places.valid[p] && channel + c < channel_end;
      Output::store_if(exists, sink.out, target, runs[c / kRun][p]);
    }
  }
}
