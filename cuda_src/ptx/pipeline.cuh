// Barriers in shared memory, and the asynchronous copies that fill it. From sm_80.
#pragma once

#include "ptx/thread.cuh"

namespace ptx {

DEVICE void barrier_init(unsigned barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void barrier_arrive(unsigned barrier) {
  asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(barrier)
               : "memory");
}

#if __CUDA_ARCH__ >= 900
#define BARRIER_PROBE "mbarrier.try_wait"
#else
#define BARRIER_PROBE "mbarrier.test_wait"
#endif

// Returns once the phase of this parity is complete. Parity 1 is complete on a fresh barrier.
DEVICE void barrier_wait(unsigned barrier, unsigned parity) {
  asm volatile("{ .reg .pred done; AGAIN: " BARRIER_PROBE
               ".parity.shared.b64 done, [%0], %1; @!done bra AGAIN; }" ::"r"(barrier),
               "r"(parity)
               : "memory");
}

#undef BARRIER_PROBE

DEVICE void copy_16_bytes_async(unsigned target, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target), "l"(source) : "memory");
}

DEVICE void wait_for_own_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// From sm_90. The barrier's current phase stays open until so many more bytes have landed.
DEVICE void barrier_expect(unsigned barrier, int bytes) {
  asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// From sm_90. It tells the barrier what to expect.
DEVICE void copy_bulk_async(unsigned target, const void* source, int bytes, unsigned barrier) {
  barrier_expect(barrier, bytes);
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(target),
      "l"(source), "r"(bytes), "r"(barrier)
      : "memory");
}

// From sm_90. Makes this thread's writes to shared memory visible to wgmma and bulk copies.
DEVICE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace ptx
