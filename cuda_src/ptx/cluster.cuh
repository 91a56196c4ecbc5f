// Clusters: neighbouring blocks that run together, and reach each other's shared memory. From
// sm_90.
#pragma once

#include "common/bits.cuh"
#include "ptx/thread.cuh"

namespace ptx {

DEVICE int rank_in_cluster() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Makes no stores visible but the setting up of barriers, and is much the quicker for it.
DEVICE void meet_cluster() {
  asm volatile(
      "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned;"
      "barrier.cluster.wait.aligned;" ::
          : "memory");
}

// Also makes the stores before it visible to the whole cluster.
DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// The same place in another block. That block must have started, and not yet ended.
DEVICE unsigned address_in_block(unsigned address, int rank) {
  unsigned mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

DEVICE void barrier_arrive_in_cluster(unsigned barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

DEVICE void store_in_cluster(unsigned address, const Bits<16>& bits) {
  asm volatile("st.shared::cluster.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(bits.word[0]), "r"(bits.word[1]), "r"(bits.word[2]), "r"(bits.word[3])
               : "memory");
}

}  // namespace ptx
