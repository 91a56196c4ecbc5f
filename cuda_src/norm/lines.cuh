// How a kernel that sums over each channel divides its work.
//
// A set is one sample, or the whole batch when kPooled. A channel's elements in a set form a line,
// which is cut into parts. Lanes run along the line, or, when kAcrossChannels, each thread walks
// down the line of its own few channels.
#pragma once

#include "common/tensor.cuh"

struct Part {
  Index set;
  Index index;
  Index channel;
};

template <class Config>
struct Lines {
  ARG Index sets;
  ARG Index channels;
  ARG Index line_length;
  ARG Index part_length;
  Divisor parts;
  Divisor channel_runs;
  Divisor inner;

  // Neighbouring threads take parts that are neighbours in memory.
  DEVICE Part own_part() const {
    const Index unit = Index(ptx::block_index()) * (Config::kThreads / Config::kLanes) +
                       ptx::thread_index() / Config::kLanes;
    if constexpr (Config::kAcrossChannels) {
      const auto [rest, channel_run] = channel_runs.split(unit);
      const auto [set, index] = parts.split(rest);
      return {set, index, channel_run * Config::kRun};
    } else {
      const auto [rest, index] = parts.split(unit);
      const auto [set, channel] = channel_runs.split(rest);
      return {set, index, channel};
    }
  }

  DEVICE Site site(const Part& part, Index position) const {
    const bool inside = position < line_length;
    if constexpr (Config::kPooled) {
      const auto [sample, in_sample] = inner.split(inside ? position : part.index * part_length);
      return {sample, part.channel, in_sample, inside};
    } else {
      return {part.set, part.channel, position, inside};
    }
  }

  // In an array of [set][part][channel].
  DEVICE long long place(const Part& part) const {
    return (part.set * parts.value + part.index) * channels + part.channel;
  }
};
