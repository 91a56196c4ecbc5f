// A ring of slots in shared memory, from the warps that bring the factors to those that multiply.
#pragma once

#include "common/index.cuh"
#include "ptx/pipeline.cuh"

// Each slot has two barriers, with which shared memory starts.
struct Slots {
  ARG int start;
  ARG int bytes;
  ARG int count;

  DEVICE void set_up(int producer_warps, int consumer_warps) const {
    if (ptx::thread_index() < count) {
      ptx::barrier_init(ptx::shared_address(16 * ptx::thread_index()), producer_warps);
      ptx::barrier_init(ptx::shared_address(16 * ptx::thread_index() + 8), consumer_warps);
    }
  }
};

class SlotCursor {
 public:
  DEVICE explicit SlotCursor(const Slots& slots) : slots(slots) {}

  DEVICE int offset() const {
    return slots.start + slot * slots.bytes;
  }

  DEVICE unsigned filled() const {
    return ptx::shared_address(16 * slot);
  }

  DEVICE unsigned emptied() const {
    return filled() + 8;
  }

  DEVICE void wait_until_filled() const {
    ptx::barrier_wait(filled(), lap);
  }

  DEVICE void wait_until_empty() const {
    ptx::barrier_wait(emptied(), lap ^ 1);
  }

  // For the whole warp, which is done with this slot.
  DEVICE void pass_on(unsigned barrier) {
    ptx::sync_warp();
    if (ptx::lane_index() == 0) {
      ptx::barrier_arrive(barrier);
    }
    advance();
  }

  DEVICE void advance() {
    const bool wraps = ++slot == slots.count;
    slot = wraps ? 0 : slot;
    lap ^= wraps;
  }

 private:
  const Slots& slots;
  int slot = 0;
  unsigned lap = 0;  // Only its parity.
};
