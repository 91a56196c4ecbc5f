#pragma once

#include "ptx/thread.cuh"

namespace ptx {

DEVICE void barrier_init(unsigned barrier, int arrivals) {
  machine::init_barrier(barrier, arrivals);
}

DEVICE void barrier_arrive(unsigned barrier) {
  machine::arrive(barrier);
}

DEVICE void barrier_wait(unsigned barrier, unsigned parity) {
  while (machine::phase_of(barrier) == parity) {
    machine::yield();
  }
}

DEVICE void copy_16_bytes_async(unsigned target, const void* source) {
  machine::check_global(source, 16, 16);
  const auto copy = [](const machine::Deferred& deferred) {
    memcpy(deferred.target, reinterpret_cast<const void*>(deferred.first), 16);
  };
  machine::defer({copy, machine::checked_shared(target, 16, 16), reinterpret_cast<size_t>(source)});
}

DEVICE void wait_for_own_copies() {
  machine::close_group();
  machine::finish_groups(0);
}

DEVICE void barrier_expect(unsigned barrier, int bytes) {
  machine::expect_bytes(barrier, bytes);
}

DEVICE void copy_bulk_async(unsigned target, const void* source, int bytes, unsigned barrier) {
  machine::check_global(source, bytes, 16);
  barrier_expect(barrier, bytes);
  machine::start_copy(target, source, bytes, barrier);
}

DEVICE void fence_async_proxy() {}

}  // namespace ptx
