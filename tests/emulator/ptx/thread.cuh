#pragma once

#include "machine.h"

namespace ptx {

using machine::block_count;
using machine::block_index;
using machine::shared_memory;
using machine::sync_block;
using machine::sync_warps;
using machine::thread_index;

DEVICE void sync_warpgroup(int number) {
  sync_warps(number, 4);
}

DEVICE int lane_index() {
  return thread_index() % 32;
}

template <class T>
DEVICE T shuffle(T value, int lane) {
  return machine::offer_of<T>(machine::exchange(&value, sizeof(T)), lane);
}

template <class T>
DEVICE T shuffle_xor(T value, int distance) {
  return shuffle(value, lane_index() ^ distance);
}

DEVICE void sync_warp() {
  shuffle(0, 0);
}

DEVICE unsigned lanes_where(bool condition) {
  const char* offers = machine::exchange(&condition, 1);
  unsigned lanes = 0;
  for (int lane = 0; lane < 32; ++lane) {
    lanes |= unsigned(machine::offer_of<bool>(offers, lane)) << lane;
  }
  return lanes;
}

DEVICE int warp_index() {
  return shuffle(thread_index() / 32, 0);
}

DEVICE bool take_turn() {
  return true;
}

DEVICE bool is_elected() {
  return shuffle(0, 0) == lane_index();
}

DEVICE unsigned shared_address(int offset) {
  return offset;
}

template <int>
DEVICE void shrink_registers() {}

template <int>
DEVICE void grow_registers() {}

}  // namespace ptx
