// Passing moments between the blocks of a running grid. The launch must be cooperative.
//
// Mailboxes are filled with ones before the launch, and each is written once. A word that is no
// longer all ones has arrived, so the data is its own flag and no fence is needed.
#pragma once

#include "common/moments.cuh"
#include "ptx/memory.cuh"

constexpr unsigned long long kNotArrived = ~0ull;

struct Letter {
  static constexpr int kWords = sizeof(Moments) / 8;
  unsigned long long word[kWords];
};

DEVICE void post_moments(Moments* mailbox, const Moments& moments) {
  Letter letter = bit_cast<Letter>(moments);
#pragma unroll
  for (unsigned long long& word : letter.word) {
    // All ones is a NaN, and stays one without its lowest bit.
    word = lesser(word, kNotArrived - 1);
  }
#pragma unroll
  for (int i = 0; i < Letter::kWords; i += 2) {
    ptx::publish_words(reinterpret_cast<char*>(mailbox) + 8 * i, &letter.word[i]);
  }
}

// Waits for `count` mailboxes, `stride` apart, and merges them for each of kLanes neighbouring
// lanes. A lane polls kBatch at a time. The whole warp must call, with one `count`.
template <int kLanes, int kBatch>
DEVICE Moments collect_moments(const Moments* mailboxes, Index stride, int count) {
  Moments total = {};
  for (int done = 0; done < count; done += kLanes * kBatch) {
    const int first = done + ptx::lane_index() % kLanes;
    Letter letters[kBatch];
    bool missing;
    do {
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const Moments* mailbox = mailboxes + lesser(first + b * kLanes, count - 1) * stride;
#pragma unroll
        for (int i = 0; i < Letter::kWords; i += 2) {
          ptx::poll_words(reinterpret_cast<const char*>(mailbox) + 8 * i, &letters[b].word[i]);
        }
      }
      missing = false;
#pragma unroll
      for (int i = 0; i < kBatch * Letter::kWords; ++i) {
        missing |= letters[i / Letter::kWords].word[i % Letter::kWords] == kNotArrived;
      }
    } while (ptx::lanes_where(missing) != 0);
    Moments arrived[kBatch];
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      Moments& moments = arrived[b];
      moments = bit_cast<Moments>(letters[b]);
      moments.count = first + b * kLanes < count ? moments.count : 0;
    }
    const Moments batch = merge_lanes<kLanes>(arrived);
    total = done == 0 ? batch : merge(total, batch);
  }
  return total;
}
