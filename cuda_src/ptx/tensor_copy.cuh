// The tensor copy engine (TMA). From sm_90. One thread starts a copy, and goes on at once.
#pragma once

#include "common/tensor_map.cuh"

namespace ptx {

DEVICE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// clang-format off
#define AT_3D "[%0, {%1, %2, %5}]"
#define AT_4D "[%0, {%1, %2, %3, %5}]"
#define AT_5D "[%0, {%1, %2, %3, %4, %5}]"
#define SHIFT_3D "{%8}"
#define SHIFT_4D "{%8, %9}"
#define SHIFT_5D "{%8, %9, %10}"
#define MAP_AND_PIXEL \
  "l"(&map), "r"(at.channel), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.sample)
#define FOR_RANK(COPY, ...)             \
  if constexpr (kRank == 1) {           \
    COPY("3d", 3D, __VA_ARGS__);        \
  } else if constexpr (kRank == 2) {    \
    COPY("4d", 4D, __VA_ARGS__);        \
  } else {                              \
    COPY("5d", 5D, __VA_ARGS__);        \
  }
#define LOAD(DIMENSIONS, RANK, OPTION, MASK)                                                   \
  asm volatile("cp.async.bulk.tensor." DIMENSIONS ".shared::cluster.global.im2col"             \
               ".mbarrier::complete_tx::bytes" OPTION " [%6], " AT_##RANK ", [%7], "           \
               SHIFT_##RANK MASK ";" ::MAP_AND_PIXEL, "r"(target), "r"(barrier), "h"(shift.x), \
               "h"(shift.y), "h"(shift.z), "h"(kBothBlocks) : "memory")
#define STORE(DIMENSIONS, RANK, MODE)                                                    \
  asm volatile("cp.async.bulk.tensor." DIMENSIONS ".global.shared::cta" MODE ".bulk_group " \
               AT_##RANK ", [%6];" ::MAP_AND_PIXEL, "r"(source) : "memory")
// clang-format on

// The barrier must expect the bytes. A load for a pair lands in both blocks of a cluster of two,
// and counts on the barrier of each.
template <int kRank>
DEVICE void load_pixels(unsigned target, const TensorMap& map, Pixel at, PixelShift shift,
                        unsigned barrier, bool for_pair = false) {
  constexpr unsigned short kBothBlocks = 3;
  if (for_pair) {
    FOR_RANK(LOAD, ".multicast::cluster", ", %11")
  } else {
    FOR_RANK(LOAD, "", "")
  }
}

// From a map of five axes that has no corners: the box that starts at `at`.
DEVICE void load_box(unsigned target, const TensorMap& map, Pixel at, unsigned barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%6], " AT_5D
      ", [%7];" ::MAP_AND_PIXEL,
      "r"(target), "r"(barrier)
      : "memory");
}

template <int kRank>
DEVICE void store_pixels(const TensorMap& map, Pixel at,
                         unsigned source){FOR_RANK(STORE, ".im2col_no_offs")}

// Closes a group of this thread's stores, which may be empty.
DEVICE void commit_stores() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// After this, the shared memory that its earlier groups came from is free.
template <int kGroupsLeft = 0>
DEVICE void wait_for_own_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kGroupsLeft) : "memory");
}

#undef AT_3D
#undef AT_4D
#undef AT_5D
#undef SHIFT_3D
#undef SHIFT_4D
#undef SHIFT_5D
#undef MAP_AND_PIXEL
#undef FOR_RANK
#undef LOAD
#undef STORE

}  // namespace ptx
