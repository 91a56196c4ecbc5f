// The ring of slabs between the loader and the two warpgroups that multiply.
//
// The multiplying warpgroups are one crew that shares every tile, or two crews that take tiles in
// turn, so that one stores while the other multiplies. A crew waits for its turn: left free, the
// two fall into step, and the tensor cores idle while both store.
#pragma once

#include "conv/tiled/layouts.cuh"
#include "conv/tiled/tiles.cuh"
#include "ptx/pipeline.cuh"

constexpr int kMostSlots = 8;
[[maybe_unused]] constexpr int kMostBuffers = 4;

DEVICE unsigned emptied_barrier(int slot) {
  return ptx::shared_address(8 * slot);
}

DEVICE unsigned filled_barrier(int slot) {
  return ptx::shared_address(8 * (kMostSlots + slot));
}

DEVICE unsigned turn_barrier(int crew) {
  return ptx::shared_address(8 * (2 * kMostSlots + crew));
}

DEVICE unsigned operand_barrier(int buffer) {
  return ptx::shared_address(8 * (3 * kMostSlots + buffer));
}

template <class Config>
DEVICE void init_ring_barriers(const Args<Config>& args) {
  const int index = ptx::thread_index();
  if (index < kMostSlots) {
    ptx::barrier_init(emptied_barrier(index), 8 / Config::kCrews * (is_paired(args) ? 2 : 1));
    ptx::barrier_init(filled_barrier(index), Config::Loader::kArrivals);
    ptx::barrier_init(turn_barrier(index), 4);
  }
}

DEVICE void arrive_as_warp(unsigned barrier) {
  ptx::sync_warp();
  if (ptx::lane_index() == 0) {
    ptx::barrier_arrive(barrier);
  }
}

// Both loaders of a pair write into the slot, and so both must know.
template <class Config>
DEVICE void release_slot(const Args<Config>& args, int slot) {
  if (is_paired(args)) {
    ptx::sync_warp();
    if (ptx::lane_index() < 2) {
      ptx::barrier_arrive_in_cluster(
          ptx::address_in_block(emptied_barrier(slot), ptx::lane_index()));
    }
  } else {
    arrive_as_warp(emptied_barrier(slot));
  }
}

struct RingCursor {
  const SharedLayout& shared;
  int slot = 0;
  unsigned lap = 0;  // Only its parity.

  DEVICE int offset() const {
    return shared.ring + slot * shared.slot_bytes;
  }

  DEVICE void wait_until_empty() const {
    ptx::barrier_wait(emptied_barrier(slot), lap ^ 1);
  }

  DEVICE void wait_until_filled() const {
    ptx::barrier_wait(filled_barrier(slot), lap);
  }

  DEVICE void advance(int slots = 1, int laps = 0) {
    slot += slots;
    const bool wraps = slot >= int(shared.slots.value);
    slot -= wraps ? int(shared.slots.value) : 0;
    lap ^= (laps + wraps) % 2u;
  }
};
