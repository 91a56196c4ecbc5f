// A GPU's threads as fibers of one host thread. A fiber runs until it has to wait for another.
#pragma once

#include <math.h>
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define DEVICE inline

struct TensorMap;
struct Pixel;
struct PixelShift;

namespace machine {

int thread_index();
int block_index();
int block_count();
char* shared_memory();

// Lets the others run. The launch fails if a whole round passes in which nobody calls `progress`.
void yield();
void progress();
[[noreturn]] void fail(const char* reason);

// A warp that polls an empty mailbox would look busy for ever. It gives up its turn instead, and
// the launch fails after very many such turns with nothing posted.
void poll_missed();
void posted();

void sync_block();
void sync_warps(int number, int warps);

// A shared address has its block's rank in the cluster, plus one, from this bit. Zero is the own.
constexpr int kRankShift = 24;
int rank_in_cluster();
void sync_cluster();

// Waits for the whole warp, and returns the 32 lanes' offers, each in a slot of kOfferBytes.
constexpr int kOfferBytes = 32;
const char* exchange(const void* offer, int bytes);

// Fail the launch on an access that is misaligned, or outside the call's arrays or the block's
// shared memory. So does an address that one launch both stores to and loads non-coherently.
enum Access { kCoherentLoad = 0, kNonCoherentLoad = 1, kStore = 2 };
void check_global(const void* address, int bytes, int alignment, Access access = kCoherentLoad);
char* checked_shared(unsigned address, int bytes, int alignment);

// Asynchronous work happens as late as it may, which exposes a missing wait.
struct Deferred {
  void (*work)(const Deferred&);
  void* target;
  unsigned long long first;
  unsigned long long second;
};
void defer(const Deferred& deferred);
void close_group();
void finish_groups(int groups_left);

// Bulk copies belong to a barrier, and not to a thread. They land only when somebody needs its
// phase to be over, and spoil their target at once, since a real copy may also land early.
void start_copy(unsigned target, const void* source, int bytes, unsigned barrier);
void expect_bytes(unsigned barrier, int bytes);
void init_barrier(unsigned barrier, int arrivals);
void arrive(unsigned barrier);
unsigned phase_of(unsigned barrier);

// In tensor_copies.cpp. A store reads shared memory only when its thread waits for it.
void load_rows(unsigned target, const TensorMap& map, int rank, Pixel at, PixelShift shift,
               unsigned barrier);
void store_rows(const TensorMap& map, int rank, Pixel at, unsigned source);
void commit_stores();
void finish_stores(int groups_left);
void forget_stores();

template <class T>
T offer_of(const char* offers, int lane) {
  T value;
  memcpy(&value, offers + lane * kOfferBytes, sizeof(T));
  return value;
}

}  // namespace machine
