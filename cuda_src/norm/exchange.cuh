// Merging moments between the blocks that share a row. The launch must be cooperative.
//
// Each block has a mailbox for each row, filled with ones before the launch. A word that is no
// longer all ones has arrived, so the data is its own flag and no fence is needed.
#pragma once

#include "norm/block_moments.cuh"
#include "ptx/memory.cuh"

constexpr unsigned long long kNotArrived = ~0ull;

struct Mailbox {
  static constexpr int kWords = sizeof(Moments) / 8;
  unsigned long long word[kWords];
};

DEVICE void post_moments(Mailbox& mailbox, const Moments& moments) {
  const Mailbox letter = bit_cast<Mailbox>(moments);
#pragma unroll
  for (int i = 0; i < Mailbox::kWords; ++i) {
    // All ones is a NaN, and stays one without its lowest bit.
    ptx::publish_word(&mailbox.word[i], lesser(letter.word[i], kNotArrived - 1));
  }
}

DEVICE Moments await_moments(const Mailbox& mailbox) {
  Mailbox letter;
  bool missing;
  do {
    missing = false;
#pragma unroll
    for (int i = 0; i < Mailbox::kWords; ++i) {
      letter.word[i] = ptx::poll_word(&mailbox.word[i]);
      missing |= letter.word[i] == kNotArrived;
    }
  } while (missing);
  return bit_cast<Moments>(letter);
}

// Merges the moments that `blocks` blocks have posted, for every thread. Uses turn 1 of
// merge_warps. There may be at most one block for each thread.
template <int kWarps>
DEVICE Moments merge_blocks(const Mailbox* mailboxes, int blocks) {
  Moments moments = {};
  if (ptx::warp_index() * 32 < blocks) {
    if (ptx::thread_index() < blocks) {
      moments = await_moments(mailboxes[ptx::thread_index()]);
    }
    moments = merge_lanes<32>(moments);
  }
  return merge_warps<kWarps>(moments, 1);
}
