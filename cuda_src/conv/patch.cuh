// The way out of every convolution kernel: `post`, the store, and the moments for a norm after it.
#pragma once

#include "common/lane_group.cuh"
#include "conv/phases.cuh"
#include "steps/steps.cuh"

// Moments go to row first_part + panel * panel_parts + part of a [row][channel] array. So do
// the totals that start a reduction.
struct Partials {
  ARG Moments* data;
  ARG Index channels;
  ARG long long first_part;
  ARG long long panel_parts;

  DEVICE Moments& at(Index panel, Index part, Index channel) const {
    return data[index(panel, part, channel)];
  }

  DEVICE Real& total(Index panel, Index part, Index channel) const {
    return reinterpret_cast<Real*>(data)[index(panel, part, channel)];
  }

  // `which` is 0 for a sum of terms, and 1 for that of their products.
  DEVICE Real& sum(Index panel, Index part, Index channel, int which) const {
    return total(panel, part, channel + which * (channels / 2));
  }

  DEVICE long long index(Index panel, Index part, Index channel) const {
    return (first_part + panel * panel_parts + part) * channels + channel;
  }
};

template <class Config>
struct Sink {
  View out;
  typename Config::Post post;
  typename Config::Aside aside;  // From what is stored to what is measured.
  Partials partials;
};

// With kSums, `post` has two further results: a term and its factor. The sums of the terms and of
// their products go to the partials, as grad/sums.cu would give them.
DEVICE void add_term(const Results<3>& results, bool is_output, Real& sum, Real& product) {
  if (is_output) {
    sum += results.value[1];
    product += results.value[1] * results.value[2];
  }
}

// A thread's share of those sums.
template <int kChannels>
class TermSums {
 public:
  DEVICE void add(int c, const Results<3>& results, bool is_output) {
    add_term(results, is_output, totals[c], totals[kChannels + c]);
  }

  // Adds up kLanes lanes, kSpacing apart, that have the same channels. The whole warp must call.
  template <int kLanes, int kSpacing = 1>
  DEVICE void leave(const Partials& partials, Index panel, Index part, Index first_channel,
                    Index channel_end) const {
    const auto post = [&](int set, Real total) {
      const Index channel = first_channel + set % kChannels;
      if (channel < channel_end) {
        partials.sum(panel, part, channel, set / kChannels) = total;
      }
    };
    if constexpr (kLanes == 1) {
#pragma unroll
      for (int set = 0; set < 2 * kChannels; ++set) {
        post(set, totals[set]);
      }
    } else {
      using Lanes = LaneGroup<kLanes, kSpacing, 2 * kChannels>;
      const Real total = Lanes::sum(totals);
      if (Lanes::leads()) {
        post(Lanes::own_set(), total);
      }
    }
  }

 private:
  Real totals[2 * kChannels] = {};
};

// The positions of a patch. Samples exist even where a position is not valid.
template <int kPositions>
struct Places {
  Index sample[kPositions];
  Index inner[kPositions];
  bool valid[kPositions];
  int ahead[kPositions] = {};
};

// Of the places that are valid. Without phases the first lane's first is, if any is.
template <class Config, class Lanes, int kChannels, int kPositions, class... Count>
DEVICE Moments moments_of_patch(const Real (&patch)[kChannels][kPositions],
                                const Places<kPositions>& places, Count... count) {
  if constexpr (kHasPhases<Config>) {
    return Lanes::moments_of_any(patch, places.valid);
  } else {
    return Lanes::moments(patch, places.valid, count...);
  }
}

// Finishes one thread's sums for kChannels channels from `channel`, less those from `channel_end`.
// Constructing it requests the operands of `post`.
template <class Config, int kChannels, int kPositions>
class PatchStore {
  static constexpr int kRun = Config::kOutputRun;
  using Output = typename Config::Output;

 public:
  DEVICE PatchStore(const Sink<Config>& sink, const Places<kPositions>& places, Index channel,
                    Index channel_end)
      : sink(sink), places(places), channel(channel), channel_end(channel_end) {
#pragma unroll
    for (int p = 0; p < kPositions; ++p) {
#pragma unroll
      for (int c = 0; c < kChannels; c += kRun) {
        sink.post.fetch(site(exists(c) ? channel + c : channel_end - kRun, p),
                        fetched[p][c / kRun]);
      }
    }
  }

  // Leaves the finished values in `patch`. Only kSums needs `terms`.
  template <bool kStores = true>
  DEVICE void store(Real (&patch)[kChannels][kPositions],
                    TermSums<kChannels>* terms = nullptr) const {
#pragma unroll
    for (int p = 0; p < kPositions; ++p) {
#pragma unroll
      for (int c = 0; c < kChannels; c += kRun) {
        Real run[kRun];
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          const auto results = sink.post.results(patch[c + i][p], fetched[p][c / kRun], i);
          run[i] = results.value[0];
          if constexpr (Config::kSums) {
            terms->add(c + i, results, places.valid[p]);
          }
        }
        if constexpr (kStores) {
          Output::store_if(places.valid[p] && exists(c), sink.out,
                           Output::address(sink.out, site(channel + c, p)), run);
        }
#pragma unroll
        for (Real& value : run) {
          value = kStores ? Output::as_stored(value) : value;
        }
        if constexpr (Config::kMeasures) {
          sink.aside.apply(site(exists(c) ? channel + c : channel_end - kRun, p), run);
        }
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          patch[c + i][p] = run[i];
        }
      }
    }
  }

 private:
  // A store waits 13 cycles for a condition of its own, so the usual case is compiled in.
  DEVICE bool exists(int c) const {
    return Config::kWholePatches || channel + c < channel_end;
  }

  DEVICE Site site(Index of_channel, int p) const {
    return {places.sample[p], of_channel, places.inner[p], places.valid[p], places.ahead[p]};
  }

  const Sink<Config>& sink;
  const Places<kPositions>& places;
  Index channel;
  Index channel_end;
  typename Config::Post::template Fetched<kRun> fetched[kPositions][kChannels / kRun];
};
