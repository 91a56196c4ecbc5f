// Which results a thread of pool.cu or spread.cu makes.
//
// It makes kRounds runs of kResults each. A run lies along the channels if kAcrossChannels, else
// along the last of the kRank further axes. Neighbouring threads have neighbouring runs.
#pragma once

#include "steps/steps.cuh"

// A setting for each axis.
template <int... kValues>
struct PerAxis {
  static DEVICE constexpr int at(int axis) {
    int value = 0;
    ((value = axis-- == 0 ? kValues : value), ...);
    return value;
  }

  static DEVICE constexpr int product(int first, int end) {
    int result = 1;
    for (int axis = first; axis < end; ++axis) {
      result *= at(axis);
    }
    return result;
  }

  // Along one axis, the place of the entry that has this index among those of the first `axes`.
  static DEVICE constexpr int digit(int index, int axis, int axes) {
    return unsigned(index) / product(axis + 1, axes) % at(axis);
  }
};

struct Extent {
  Divisor runs;  // Of the result.
  ARG Index sources;
  // What a mean counts of the axis that is pooled, padding included.
  ARG Index counted_start;
  ARG Index counted_end;

  DEVICE Real counted(Index start, int taps) const {
    return lesser(start + taps, counted_end) - greater(start, counted_start);
  }
};

template <class Config>
struct Place {
  Site site;
  Index run[Config::kRank];
};

template <class Config>
struct Places {
  ARG Index count;
  Divisor channel_runs;
  Extent extents[Config::kRank];

  // How many positions a run covers along an axis.
  static DEVICE constexpr int width(int axis) {
    return Config::kAcrossChannels || axis < Config::kRank - 1 ? 1 : Config::kResults;
  }

  DEVICE Place<Config> of_round(int round) const {
    const Index index = (Index(ptx::block_index()) * Config::kRounds + round) * Config::kThreads +
                        ptx::thread_index();
    Place<Config> place;
    Split<Index> rest = {lesser(index, count - 1), 0};
    if constexpr (Config::kAcrossChannels) {
      rest = channel_runs.split(rest.quotient);
      place.site.channel = rest.remainder * Config::kResults;
    }
    const Index position = rest.quotient;
    Index plane = 1;
#pragma unroll
    for (int axis = Config::kRank - 1; axis >= 0; --axis) {
      rest = extents[axis].runs.split(rest.quotient);
      place.run[axis] = rest.remainder;
      plane *= extents[axis].runs.value;
    }
    place.site.inner = (position - rest.quotient * plane) * width(Config::kRank - 1);
    if constexpr (!Config::kAcrossChannels) {
      rest = channel_runs.split(rest.quotient);
      place.site.channel = rest.remainder;
    }
    place.site.sample = rest.quotient;
    place.site.wanted = index < count;
    return place;
  }
};
