// Split sums, for a layer with too few tiles to fill the card. The blocks of a cluster share one
// tile, and each multiplies some of its input channels.
//
// Every warp then sends its sums to the one block that finishes that warp's share. There they are
// added in the order of the blocks, so the result repeats bit for bit.
#pragma once

#include "conv/tiled/multiply.cuh"

// Returns whether this warp has the totals. All threads of the cluster meet once within.
template <class Config>
DEVICE bool merge_sums(const Args<Config>& args, Sums<Config>& sums) {
  constexpr int kQuads = Config::kWidth / 8;
  const int blocks = args.tiling.cluster.value;
  const int warp = ptx::warp_index() - kWarpgroup / 32;
  const int finisher = args.tiling.cluster.split(warp).remainder;
  // An inbox is [warp that the block finishes][sender][quad][lane].
  const auto place = [&](int sender, int quad) {
    const int index = ((warp - finisher + sender) * kQuads + quad) * 32 + ptx::lane_index();
    return args.shared.inbox + index * int(sizeof(Chunk));
  };

  const unsigned target =
      ptx::address_in_block(ptx::shared_address(place(ptx::rank_in_cluster(), 0)), finisher);
#pragma unroll
  for (int quad = 0; quad < kQuads; ++quad) {
    const float* own = &sums[4 * quad];
    const Pack<float, 4> four = {{own[0], own[1], own[2], own[3]}};
    ptx::store_in_cluster(target + quad * 32 * sizeof(Chunk), bit_cast<Chunk>(four));
  }
  ptx::sync_cluster();
  if (finisher != ptx::rank_in_cluster()) {
    return false;
  }

#pragma unroll 1
  for (int sender = 0; sender < blocks; ++sender) {
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      float four[4];
      unpack<float>(Chunk(shared_at<Chunk>(place(sender, quad))), four);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[4 * quad + i] = sender == 0 ? four[i] : sums[4 * quad + i] + four[i];
      }
    }
  }
  return true;
}
