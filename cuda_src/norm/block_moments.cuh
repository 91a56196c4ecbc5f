// Merging moments beyond one warp, and turning them into a norm's coefficients.
#pragma once

#include "common/moments.cuh"
#include "common/steps.cuh"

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

DEVICE Coefficients coefficients_of(const Moments& moments, Real eps, Real weight, Real bias) {
  const Real scale = weight / sqrt(moments.squares / moments.count + eps);
  return {moments.mean, scale, bias - moments.mean_rest * scale, 0};
}
