// The ring of slabs between the staging warpgroup and the two that multiply.
//
// The multiplying warpgroups are one team that shares every tile, or two teams that take tiles in
// turn, so that one stores while the other multiplies. A waiter can only tell a barrier's phase
// from the next, so each team has its own "filled" barriers and never sees the other's slabs go by.
#pragma once

#include "conv/tiles.cuh"
#include "ptx/pipeline.cuh"

constexpr int kMostSlots = 8;

DEVICE unsigned emptied_barrier(int slot) {
  return ptx::shared_address(8 * slot);
}

DEVICE unsigned filled_barrier(int team, int slot) {
  return ptx::shared_address(8 * ((1 + team) * kMostSlots + slot));
}

template <int kTeams>
DEVICE void init_ring_barriers() {
  const int slot = ptx::thread_index();
  if (slot < kMostSlots) {
    ptx::barrier_init(emptied_barrier(slot), 8 / kTeams);
    ptx::barrier_init(filled_barrier(0, slot), 4);
    ptx::barrier_init(filled_barrier(1, slot), 4);
  }
}

DEVICE void arrive_as_warp(unsigned barrier) {
  ptx::sync_warp();
  if (ptx::lane_index() == 0) {
    ptx::barrier_arrive(barrier);
  }
}

struct RingWriter {
  const SharedLayout& shared;
  int team = 0;
  int slot = 0;
  unsigned parity = 1;

  DEVICE int offset() const {
    return shared.ring + slot * shared.slot_bytes;
  }

  DEVICE unsigned barrier() const {
    return filled_barrier(team, slot);
  }

  DEVICE void wait_until_empty() const {
    ptx::barrier_wait(emptied_barrier(slot), parity);
  }

  DEVICE void publish() {
    arrive_as_warp(barrier());
    if (++slot == shared.slots) {
      slot = 0;
      parity ^= 1;
    }
  }
};

struct RingReader {
  const SharedLayout& shared;
  int team;
  int slot = 0;
  unsigned parities = 0;  // A bit for each slot.

  // Waits for the next slab and returns its slot.
  DEVICE int take() {
    const int taken = slot;
    ptx::barrier_wait(filled_barrier(team, taken), parities >> taken & 1);
    parities ^= 1u << taken;
    skip(1);
    return taken;
  }

  // `slabs` is at most the number of slots.
  DEVICE void skip(int slabs) {
    slot += slabs;
    slot -= slot >= shared.slots ? shared.slots : 0;
  }

  DEVICE unsigned address(int taken) const {
    return ptx::shared_address(shared.ring + taken * shared.slot_bytes);
  }

  DEVICE void release(int taken) const {
    arrive_as_warp(emptied_barrier(taken));
  }
};
