// How a kernel that sums over each channel divides its work.
//
// A set is one sample, or the whole batch when kPooled. A channel's elements in a set form a line,
// which is cut into parts. Several threads share a part, and take its positions in turn: kLanes
// lanes, or when kAcrossChannels a column of the block. Its rows then lie along the channels.
#pragma once

#include "common/tensor.cuh"

struct Part {
  Index set;
  Index index;
  Index channel;
  int sharer;  // Which of those that share it this thread is.
  bool spare;  // Such a thread loads nothing, and is only there for the others to meet.
};

template <class Config>
struct Lines {
  ARG Index sets;
  ARG Index channels;
  ARG Index line_length;
  ARG Index part_length;
  Divisor parts;
  Divisor tiles;  // Of channels: single ones, or those of a block's row.
  Divisor row_threads;
  ARG int rows;
  Divisor inner;

  DEVICE int sharers() const {
    return Config::kAcrossChannels ? rows : Config::kLanes;
  }

  // Across channels the parts take turns along the line, a stretch at a time. So the whole grid
  // moves through memory in its order, and leaves the end in L2.
  DEVICE Index start_of(const Part& part, Index done, int stretch) const {
    return Config::kAcrossChannels ? done * Index(parts.value) + part.index * stretch
                                   : part.index * part_length + done;
  }

  // Neighbouring threads take parts that are neighbours in memory.
  DEVICE Part own_part() const {
    if constexpr (Config::kAcrossChannels) {
      const auto [rest, tile] = tiles.split(Index(ptx::block_index()));
      const auto [set, index] = parts.split(rest);
      const auto [row, column] = row_threads.split(ptx::thread_index());
      const Index channel = (tile * Index(row_threads.value) + column) * Config::kRun;
      return {set, index, lesser(channel, channels - Config::kRun), row,
              row >= rows || channel >= channels};
    } else {
      const Index unit = Index(ptx::block_index()) * (Config::kThreads / Config::kLanes) +
                         ptx::thread_index() / Config::kLanes;
      const auto [rest, index] = parts.split(unit);
      const auto [set, channel] = tiles.split(rest);
      return {lesser(set, sets - 1), index, channel, ptx::thread_index() % Config::kLanes,
              set >= sets};
    }
  }

  DEVICE Site site(const Part& part, Index position) const {
    const bool inside = position < line_length && !part.spare;
    if constexpr (Config::kPooled) {
      const auto [sample, in_sample] = inner.split(inside ? position : part.index * part_length);
      return {sample, part.channel, in_sample, inside};
    } else {
      return {part.set, part.channel, position, inside};
    }
  }

  // Leaves the totals of each column in the first row. The whole block must call.
  template <class Total, int kCount, class Merge>
  DEVICE void merge_rows(const Part& part, Total (&totals)[kCount], Merge merge) const {
    const auto posted = [](int thread, int i) -> Total& {
      return shared_at<Total>((i * Config::kThreads + thread) * sizeof(Total));
    };
    for (int left = rows; left > 1; left = (left + 1) / 2) {
      const int half = (left + 1) / 2;
      if (part.sharer >= half && part.sharer < left) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          posted(ptx::thread_index(), i) = totals[i];
        }
      }
      ptx::sync_block();
      if (part.sharer + half < left) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          totals[i] = merge(totals[i], posted(ptx::thread_index() + half * row_threads.value, i));
        }
      }
    }
  }

  // In an array of [set][part][channel].
  DEVICE long long place(const Part& part) const {
    return (part.set * parts.value + part.index) * channels + part.channel;
  }
};
