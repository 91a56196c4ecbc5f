#include "machine.h"

#include <sys/mman.h>

#include <algorithm>
#include <deque>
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
    posix_memalign(&memory, 128, size + band_bytes());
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

struct Block {
  int index;
  Barrier barrier;
  std::vector<Warp> warps;
  SharedMemory shared;
  std::vector<BulkCopy> copies;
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
  if (address % alignment || address + 1ull * bytes > unsigned(launch.shared_bytes)) {
    fail("misaligned or outside shared memory");
  }
  return shared_memory() + address;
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

void start_copy(const BulkCopy& copy) {
  current->block->copies.push_back(copy);
}

void land_copies(unsigned barrier) {
  auto& copies = current->block->copies;
  const auto waits = [barrier](const BulkCopy& copy) { return copy.barrier != barrier; };
  const auto due = std::partition(copies.begin(), copies.end(), waits);
  for (auto copy = due; copy != copies.end(); ++copy) {
    memcpy(copy->target, copy->source, copy->bytes);
  }
  copies.erase(due, copies.end());
}

// Returns null, or why the launch failed.
extern "C" const char* emulate(void (*kernel)(const void*), const void* args, int blocks,
                               int threads, int shared_bytes, int cooperative,
                               const char* const* ranges) {
  launch = {kernel, args, blocks, threads, shared_bytes, cooperative, ranges};
  failure = nullptr;
  marks.clear();
  for (const char* const* range = ranges; *range; range += 2) {
    marks.emplace_back(range[1] - range[0]);
  }
  const int together = cooperative ? blocks : 1;
  for (int first = 0; first < blocks && !failure; first += together) {
    run_together(first, together);
  }
  if (failure) {
    fibers.clear();
  }
  return failure;
}

}  // namespace machine
