#pragma once

#include "common/bits.cuh"

namespace ptx {

using machine::rank_in_cluster;
using machine::sync_cluster;

DEVICE void meet_cluster() {
  sync_cluster();
}

DEVICE unsigned address_in_block(unsigned address, int rank) {
  return address | (rank + 1) << machine::kRankShift;
}

DEVICE void barrier_arrive_in_cluster(unsigned barrier) {
  machine::arrive(barrier);
}

DEVICE void store_in_cluster(unsigned address, const Bits<16>& bits) {
  memcpy(machine::checked_shared(address, 16, 16), &bits, 16);
}

}  // namespace ptx
