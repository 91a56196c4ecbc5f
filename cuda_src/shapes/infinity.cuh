// NVRTC has no header that names it.
#pragma once

#include "common/bits.cuh"

DEVICE Real infinity() {
  return bit_cast<float>(0x7f800000u);
}
