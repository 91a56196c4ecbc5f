// Merging moments beyond one warp.
#pragma once

#include "common/bits.cuh"
#include "common/moments.cuh"

// Shared memory that merge_warps uses, from offset 0.
template <class Part>
constexpr int kMergeBytes = 2 * 32 * sizeof(Part);

// Merges the Moments or Totals of a block's warps, at most kWarps, for every thread. Successive
// calls must alternate `turn`, which saves a second barrier.
template <int kWarps, class Part>
DEVICE Part merge_warps(const Part& own, int turn, unsigned warps = kWarps) {
  Part* slots = &shared_at<Part>(0) + turn * 32;
  if (ptx::lane_index() == 0) {
    slots[ptx::thread_index() / 32] = own;
  }
  ptx::sync_block();
  const unsigned slot = unsigned(ptx::lane_index()) % kWarps;
  return merge_lanes<kWarps>(slot < warps ? slots[slot] : Part{});
}
