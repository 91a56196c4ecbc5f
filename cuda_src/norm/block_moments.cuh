// Merging moments beyond one warp.
#pragma once

#include "common/bits.cuh"
#include "common/moments.cuh"

// Shared memory that merge_warps uses, from offset 0.
[[maybe_unused]] constexpr int kMergeBytes = 2 * 32 * sizeof(Moments);

// Merges the moments of a block's kWarps warps, for every thread. Successive calls must alternate
// `turn`, which saves a second barrier.
template <int kWarps>
DEVICE Moments merge_warps(const Moments& own, int turn) {
  Moments* slots = &shared_at<Moments>(0) + turn * 32;
  if (ptx::lane_index() == 0) {
    slots[ptx::thread_index() / 32] = own;
  }
  ptx::sync_block();
  return merge_lanes<kWarps>(slots[ptx::lane_index() % kWarps]);
}
