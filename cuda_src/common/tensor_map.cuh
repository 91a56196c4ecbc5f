// Arrays as the tensor copy engine sees them; see `TensorMap` of _plan/arguments.py.
//
// A copy moves rows of 32, 64 or 128 bytes, each a run of channels. In shared memory they follow
// each other, swizzled. What lies outside the array is read as zero, and is not written.
#pragma once

#include "ptx/thread.cuh"

struct alignas(64) TensorMap {
  unsigned long long word[16];
};

// A copy of pixels starts here. It goes on along x, y, z and the samples, between the map's
// corners.
struct Pixel {
  int channel;
  int x;
  int y;
  int z;
  int sample;
};

// Moves all the pixels of a load.
struct PixelShift {
  unsigned short x;
  unsigned short y;
  unsigned short z;
};

// Where a byte is that would otherwise be at this offset in shared memory. The same 16 bytes of
// eight rows then lie in different banks.
DEVICE int swizzled(int offset, int row_bytes) {
  return offset ^ (offset >> 3 & (row_bytes - 16));
}
