#pragma once

#include "common/tensor_map.cuh"
#include "ptx/cluster.cuh"

namespace ptx {

DEVICE void prefetch_map(const TensorMap&) {}

template <int kRank>
DEVICE void load_pixels(unsigned target, const TensorMap& map, Pixel at, PixelShift shift,
                        unsigned barrier, bool for_pair = false) {
  for (int block = 0; block <= for_pair; ++block) {
    const int rank = for_pair ? block : rank_in_cluster();
    machine::load_rows(address_in_block(target, rank), map, kRank, at, shift,
                       address_in_block(barrier, rank));
  }
}

DEVICE void load_box(unsigned target, const TensorMap& map, Pixel at, unsigned barrier) {
  machine::load_rows(target, map, 0, at, {}, barrier);
}

template <int kRank>
DEVICE void store_pixels(const TensorMap& map, Pixel at, unsigned source) {
  machine::store_rows(map, kRank, at, source);
}

DEVICE void commit_stores() {
  machine::commit_stores();
}

template <int kGroupsLeft = 0>
DEVICE void wait_for_own_stores() {
  machine::finish_stores(kGroupsLeft);
}

}  // namespace ptx
