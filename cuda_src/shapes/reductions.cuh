// What the values along a line are reduced to. From kLogsumexp on they start from the maximum.
#pragma once

#include "shapes/infinity.cuh"
#include "steps/functions.cuh"

enum Kind { kSum, kMax, kMin, kLogsumexp, kSoftmax, kLayerNorm, kRmsNorm };

template <Kind kKind>
DEVICE Real combined(Real a, Real b) {
  return kKind == kSum ? a + b : kKind == kMin ? minimum(a, b) : maximum(a, b);
}

template <Kind kKind>
DEVICE Real neutral() {
  return kKind == kSum ? 0 : kKind == kMin ? infinity() : -infinity();
}
