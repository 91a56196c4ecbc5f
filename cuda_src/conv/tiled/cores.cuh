// The two ways to multiply on tensor cores. They read the same shared memory and leave their sums
// in the same places: warp w of a warpgroup has channels 16 w to 16 w + 15, and sum i of its lane l
// is channel l / 4 + 8 (i / 2 % 2) at position 8 (i / 4) + 2 (l % 4) + i % 2.
#pragma once

#include "conv/tiled/tiles.cuh"
#include "ptx/mma.cuh"
#include "ptx/pipeline.cuh"
#include "ptx/wgmma.cuh"

// Shared-memory addresses of one step's operands, in chunks.
struct StepOperands {
  unsigned weights;
  unsigned input;
  unsigned input_gap;  // From the first chunk to the second.
};

// Hopper. Products are asynchronous: `commit` closes a group of them, and `wait` awaits groups.
template <int kLoaderRegisters>
struct WgmmaCore {
  // A block starts with 168 registers for each of its three warpgroups' threads.
  static DEVICE void become_loader() {
    ptx::shrink_registers<kLoaderRegisters>();
  }

  static DEVICE void become_multiplier() {
    ptx::grow_registers<(3 * 168 - kLoaderRegisters) / 16 * 8>();
  }

  static DEVICE void request_weights(unsigned target, const char* source, int bytes,
                                     unsigned barrier) {
    if (ptx::thread_index() == 0) {
      ptx::copy_bulk_async(target, source, bytes, barrier);
    }
  }

  static DEVICE void finish_staging() {}

  // The fence may stand anywhere between the writes and the products. Here its wait overlaps
  // products that are still running; in the stager it would delay the next loads.
  static DEVICE void accept_staged() {
    ptx::fence_async_proxy();
  }

  static DEVICE void begin() {
    ptx::wgmma_fence();
  }

  template <Format kFormat, int kWidth, class Loader, int kCount>
  static DEVICE void multiply(float (&sums)[kCount], const StepOperands& step) {
    ptx::wgmma<kFormat, kWidth>(
        sums, descriptor<typename Loader::WeightLayout>(step.weights, kBlockChannels),
        descriptor<typename Loader::InputLayout>(step.input, step.input_gap));
  }

  static DEVICE void commit() {
    ptx::wgmma_commit();
  }

  template <int kGroupsLeft>
  static DEVICE void wait() {
    ptx::wgmma_wait<kGroupsLeft>();
  }

  template <int kCount>
  static DEVICE void pin(float (&sums)[kCount]) {
    ptx::pin_registers(sums);
  }

 private:
  template <class Layout>
  static DEVICE unsigned long long descriptor(unsigned start, unsigned gap) {
    if constexpr (Layout::kSwizzled) {
      return ptx::swizzled_descriptor<Layout::kRowStep * sizeof(Chunk)>(start);
    } else {
      return ptx::matrix_descriptor(start, gap);
    }
  }
};

// Every other card from sm_80. A product is complete when it returns.
struct MmaCore {
  static DEVICE void become_loader() {}

  static DEVICE void become_multiplier() {}

  static DEVICE void request_weights(unsigned target, const char* source, int bytes, unsigned) {
    for (int at = ptx::thread_index() * 16; at < bytes; at += kWarpgroup * 16) {
      ptx::copy_16_bytes_async(target + at, source + at);
    }
  }

  static DEVICE void finish_staging() {
    ptx::wait_for_own_copies();
  }

  static DEVICE void accept_staged() {}

  static DEVICE void begin() {}

  template <Format kFormat, int kWidth, class Loader, int kCount>
  static DEVICE void multiply(float (&sums)[kCount], const StepOperands& step) {
    static_assert(!Loader::InputLayout::kSwizzled && !Loader::WeightLayout::kSwizzled);
    const int lane = ptx::lane_index();
    const int channel = ptx::thread_index() / 32 % 4 * 16 + lane % 16;
    const Chunk weights =
        ptx::load_matrices(16 * (step.weights + lane / 16 * kBlockChannels + channel));
    const unsigned row = step.input + lane / 8 % 2 * step.input_gap + lane / 16 * 8 + lane % 8;
#pragma unroll
    for (int i = 0; i < kWidth / 2; i += 8) {
      const Chunk input = ptx::load_matrices(16 * (row + 2 * i));
      ptx::mma<kFormat>(&sums[i], weights, input.word[0], input.word[1]);
      ptx::mma<kFormat>(&sums[i + 4], weights, input.word[2], input.word[3]);
    }
  }

  static DEVICE void commit() {}

  template <int>
  static DEVICE void wait() {}

  template <int kCount>
  static DEVICE void pin(float (&)[kCount]) {}
};
