// Where a thread is, and how it meets the other threads of its warp and block.
#pragma once

#define DEVICE __device__ __forceinline__

namespace ptx {

constexpr unsigned kWholeWarp = 0xffffffffu;

DEVICE int thread_index() {
  return threadIdx.x;
}

DEVICE int lane_index() {
  return threadIdx.x % 32;
}

DEVICE int block_index() {
  return blockIdx.x;
}

DEVICE int block_count() {
  return gridDim.x;
}

DEVICE void sync_block() {
  __syncthreads();
}

// Of so many warps, which all give the same number, from 0 to 14.
DEVICE void sync_warps(int number, int warps) {
  asm volatile("barrier.sync %0, %1;" ::"r"(number + 1), "r"(32 * warps) : "memory");
}

DEVICE void sync_warpgroup(int number) {
  sync_warps(number, 4);
}

DEVICE void sync_warp() {
  __syncwarp();
}

template <class T>
DEVICE T shuffle(T value, int lane) {
  return __shfl_sync(kWholeWarp, value, lane);
}

template <class T>
DEVICE T shuffle_xor(T value, int distance) {
  return __shfl_xor_sync(kWholeWarp, value, distance);
}

// A bit for each lane whose condition holds.
DEVICE unsigned lanes_where(bool condition) {
  return __ballot_sync(kWholeWarp, condition);
}

// The shuffle tells the compiler that the whole warp agrees, which keeps what is derived from the
// index in uniform registers.
DEVICE int warp_index() {
  return shuffle(thread_index() / 32, 0);
}

// Swizzled layouts repeat after 1024 bytes.
DEVICE char* shared_memory() {
  extern __shared__ __align__(1024) char dynamic_shared[];
  return dynamic_shared;
}

// The 32-bit address by which barriers, copies and matrix instructions name shared memory.
DEVICE unsigned shared_address(int offset) {
  return static_cast<unsigned>(__cvta_generic_to_shared(shared_memory())) + offset;
}

// From sm_90, for a kernel that may start before the one that it follows has ended. This lets the
// next one start, and waits for that end. It returns true, but the compiler cannot know that, and
// so moves no non-coherent load ahead of it.
DEVICE bool take_turn() {
  unsigned long long time;
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait; mov.u64 %0, %%clock64;"
               : "=l"(time)::"memory");
  return __any_sync(kWholeWarp, time != ~0ull);
}

// From sm_90. True in one lane, always the same. The whole warp must call. Unlike a test of the
// lane's index, it lets the compiler keep that lane's work in uniform registers.
DEVICE bool is_elected() {
  int elected;
  asm volatile("{ .reg .pred chosen; elect.sync _|chosen, 0xffffffff; selp.b32 %0, 1, 0, chosen; }"
               : "=r"(elected));
  return elected;
}

// sm_90a only. Every thread of a warpgroup must make the same call.
template <int kRegisters>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace ptx
