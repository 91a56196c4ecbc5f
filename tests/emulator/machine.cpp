#include "machine.h"

#include <sys/mman.h>

#include <algorithm>
#include <deque>
#include <map>
#include <memory>
#include <vector>

extern "C" [[gnu::weak]] void __asan_init();

namespace machine {
namespace {

constexpr int kStackBytes = 256 * 1024;  // Red zones make frames several times as large.

// The compiler's own jumps, because AddressSanitizer intercepts the C library's and takes every
// stack for the thread's. One may not be in the same function as its `__builtin_setjmp`.
// Callers must not be optimised by what they seem to do, since other fibers run meanwhile.
using Place = void* [5];

[[noreturn, gnu::noipa]] void jump_to(Place place) {
  __builtin_longjmp(place, 1);
}

struct Barrier {
  int arrived = 0;
  int generation = 0;

  void wait(int threads) {
    const int entered = generation;
    progress();
    if (++arrived == threads) {
      arrived = 0;
      ++generation;
    }
    while (generation == entered) {
      yield();
    }
  }
};

struct Warp {
  Barrier barrier;
  char offers[2][32 * kOfferBytes];
};

// Of its exact size under AddressSanitizer. Otherwise a band after it shows stray stores.
class SharedMemory {
 public:
  void allocate(int size) {
    void* memory;
    posix_memalign(&memory, 1024, size + band_bytes());
    bytes.reset(static_cast<char*>(memset(memory, 0xff, size + band_bytes())));
    band = start() + size;
  }

  char* start() const {
    return bytes.get();
  }

  bool intact() const {
    return std::all_of(band, band + band_bytes(), [](char byte) { return byte == char(0xff); });
  }

 private:
  static int band_bytes() {
    return __asan_init ? 0 : 1024;
  }

  std::unique_ptr<char, void (*)(void*)> bytes{nullptr, free};
  char* band;
};

struct BulkCopy {
  char* target;
  std::vector<char> bytes;
};

// An mbarrier. A phase ends when it has all its arrivals, and the bytes that it expects.
struct SharedBarrier {
  int arrivals = 0;
  int missing = 0;
  unsigned phase = 0;
  int missing_bytes = 0;
  std::vector<BulkCopy> copies;

  SharedBarrier& settled() {
    if (missing == 0 && missing_bytes == 0) {
      for (const BulkCopy& copy : copies) {
        memcpy(copy.target, copy.bytes.data(), copy.bytes.size());
      }
      *this = {arrivals, arrivals, phase ^ 1};
    }
    return *this;
  }
};

struct Block {
  int index;
  Barrier barrier;
  std::vector<Warp> warps;
  SharedMemory shared;
  Barrier warpgroups[15];
  Barrier cluster;  // That of its first block counts.
  std::map<unsigned, SharedBarrier> barriers;
  int live_threads;
};

// The kinds of Access that have started at each byte of one array. Untouched pages cost nothing.
class AccessMarks {
 public:
  explicit AccessMarks(size_t size) : size(size + 1) {
    constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    marks = static_cast<char*>(mmap(nullptr, this->size, PROT_READ | PROT_WRITE, kFlags, -1, 0));
  }

  AccessMarks(const AccessMarks&) = delete;

  ~AccessMarks() {
    munmap(marks, size);
  }

  bool clashes(size_t offset, Access access) {
    return access != kCoherentLoad && (marks[offset] |= access) == (kNonCoherentLoad | kStore);
  }

 private:
  size_t size;
  char* marks;
};

struct Fiber {
  Block* block;
  int thread;
  bool done;
  bool started = false;
  Place resume;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  std::deque<Deferred> deferred;  // One without work closes a group.
  int groups;
};

struct Launch {
  void (*kernel)(const void*);
  const void* args;
  int blocks;
  int threads;
  int shared_bytes;
  int cooperative;
  int cluster;
  const char* const* ranges;  // Pairs of start and end, then null.
};

Launch launch;
std::deque<AccessMarks> marks;  // For each range.
std::deque<Fiber> fibers;
Fiber* current;
Place scheduler;
long long steps;
const char* failure;
bool turn_over;
int fruitless_polls;

// Fibers outlive their launch, since starting one is slow.
void fiber_main() {
  for (;;) {
    launch.kernel(launch.args);
    current->done = true;
    --current->block->live_threads;
    progress();
    yield();
  }
}

[[gnu::noipa]] void resume(Fiber& fiber) {
  current = &fiber;
  if (__builtin_setjmp(scheduler)) {
    return;
  }
  if (fiber.started) {
    jump_to(fiber.resume);
  }
  static ucontext_t context;
  fiber.started = true;
  getcontext(&context);
  // Stacks that all ended alike within a page would evict each other from the host's cache.
  context.uc_stack = {fiber.stack.get(), 0, size_t(kStackBytes - fiber.thread % 32 * 128)};
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

// Each warp runs as far ahead of the others as it can, which exposes a missing barrier.
void run_together(int first_block, int count) {
  std::vector<Block> blocks(count);
  const int total = count * launch.threads;
  fibers.resize(std::max<size_t>(fibers.size(), total));
  for (int i = 0; i < total; ++i) {
    Block& block = blocks[i / launch.threads];
    if (i % launch.threads == 0) {
      block.index = first_block + i / launch.threads;
      block.warps.resize(launch.threads / 32);
      block.live_threads = launch.threads;
      block.shared.allocate(launch.shared_bytes);
    }
    fibers[i].block = &block;
    fibers[i].thread = i % launch.threads;
    fibers[i].done = false;
  }
  for (int live = total; live > 0 && !failure;) {
    const long long before_round = steps;
    for (int warp = 0; warp < total; warp += 32) {
      turn_over = false;
      for (long long before = -1; before != steps && !turn_over;) {
        before = steps;
        for (int i = warp; i < warp + 32 && !failure; ++i) {
          if (!fibers[i].done) {
            resume(fibers[i]);
            live -= fibers[i].done;
          }
        }
      }
    }
    if (steps == before_round && !failure) {
      failure = "deadlock";
    }
  }
  for (const Block& block : blocks) {
    failure = block.shared.intact() ? failure : "a store past the end of shared memory";
  }
}

Block& block_at(unsigned address) {
  const int rank = int(address >> kRankShift) - 1;
  if (rank >= launch.cluster) {
    fail("a block outside the cluster");
  }
  Block& block = current->block[rank < 0 ? 0 : rank - rank_in_cluster()];
  if (block.live_threads == 0) {
    fail("shared memory of a block that has ended");
  }
  return block;
}

SharedBarrier& barrier_at(unsigned address) {
  checked_shared(address, 8, 8);
  SharedBarrier& barrier = block_at(address).barriers[address % (1 << kRankShift)];
  if (barrier.arrivals == 0) {
    fail("a barrier that nobody has set up");
  }
  return barrier.settled();
}

}  // namespace

int thread_index() {
  return current->thread;
}

int block_index() {
  return current->block->index;
}

int block_count() {
  return launch.blocks;
}

char* shared_memory() {
  return current->block->shared.start();
}

[[gnu::noipa]] void yield() {
  if (!__builtin_setjmp(current->resume)) {
    jump_to(scheduler);
  }
}

void progress() {
  ++steps;
}

void fail(const char* reason) {
  failure = reason;
  jump_to(scheduler);
}

void poll_missed() {
  turn_over = true;
  if (++fruitless_polls > 100'000'000) {
    fail("a mailbox that nobody fills");
  }
}

void posted() {
  fruitless_polls = 0;
}

void sync_block() {
  current->block->barrier.wait(launch.threads);
}

void sync_warps(int number, int warps) {
  current->block->warpgroups[number].wait(32 * warps);
}

int rank_in_cluster() {
  return block_index() % launch.cluster;
}

void sync_cluster() {
  current->block[-rank_in_cluster()].cluster.wait(launch.cluster * launch.threads);
}

const char* exchange(const void* offer, int bytes) {
  Warp& warp = current->block->warps[current->thread / 32];
  char* offers = warp.offers[warp.barrier.generation % 2];
  memcpy(offers + current->thread % 32 * kOfferBytes, offer, bytes);
  warp.barrier.wait(32);
  return offers;
}

void check_global(const void* address, int bytes, int alignment, Access access) {
  if (reinterpret_cast<size_t>(address) % alignment) {
    fail("misaligned global access");
  }
  const char* start = static_cast<const char*>(address);
  for (const char* const* range = launch.ranges; *range; range += 2) {
    if (start >= range[0] && start + bytes <= range[1]) {
      if (marks[(range - launch.ranges) / 2].clashes(start - range[0], access)) {
        fail("a non-coherent load of what the launch writes");
      }
      return;
    }
  }
  fail("global access outside every array");
}

char* checked_shared(unsigned address, int bytes, int alignment) {
  const unsigned offset = address % (1 << kRankShift);
  if (offset % alignment || offset + 1ull * bytes > unsigned(launch.shared_bytes)) {
    fail("misaligned or outside shared memory");
  }
  return block_at(address).shared.start() + offset;
}

void defer(const Deferred& deferred) {
  current->deferred.push_back(deferred);
}

void close_group() {
  defer({});
  ++current->groups;
}

void finish_groups(int groups_left) {
  for (; current->groups > groups_left; current->deferred.pop_front()) {
    const Deferred& next = current->deferred.front();
    next.work ? next.work(next) : void(--current->groups);
  }
}

void start_copy(unsigned target, const void* source, int bytes, unsigned barrier) {
  SharedBarrier& counter = barrier_at(barrier);
  char* place = static_cast<char*>(memset(checked_shared(target, bytes, 16), 0xff, bytes));
  const char* start = static_cast<const char*>(source);
  counter.copies.push_back({place, {start, start + bytes}});
  counter.missing_bytes -= bytes;
  progress();
}

void expect_bytes(unsigned barrier, int bytes) {
  barrier_at(barrier).missing_bytes += bytes;
}

void init_barrier(unsigned barrier, int arrivals) {
  checked_shared(barrier, 8, 8);
  current->block->barriers[barrier] = {arrivals, arrivals};
}

void arrive(unsigned barrier) {
  if (--barrier_at(barrier).missing < 0) {
    fail("an arrival at a phase that only waits for bytes");
  }
  progress();
}

unsigned phase_of(unsigned barrier) {
  return barrier_at(barrier).phase;
}

// Returns null, or why the launch failed.
extern "C" const char* emulate(void (*kernel)(const void*), const void* args, int blocks,
                               int threads, int shared_bytes, int cooperative, int cluster,
                               const char* const* ranges) {
  launch = {kernel, args, blocks, threads, shared_bytes, cooperative, cluster, ranges};
  failure = nullptr;
  marks.clear();
  forget_stores();
  for (const char* const* range = ranges; *range; range += 2) {
    marks.emplace_back(range[1] - range[0]);
  }
  const int together = cooperative ? blocks : cluster;
  for (int first = 0; first < blocks && !failure; first += together) {
    run_together(first, together);
  }
  if (failure) {
    fibers.clear();
  }
  return failure;
}

}  // namespace machine
