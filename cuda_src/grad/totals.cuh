// What a norm's gradient needs to know of a set of values and of their gradients.
#pragma once

#include "common/steps.cuh"

struct Totals {
  Moments moments;
  Real sum;        // Of the gradients.
  Real product;    // The sum of each gradient times its value's distance from `moments.mean`.
  Real unused[2];  // A mailbox takes whole 16 bytes.

  DEVICE void recentre(const Moments& merged) {
    product += moments.count > 0 ? sum * (moments.mean - merged.mean) : 0;
  }
};

template <int kLanes>
DEVICE Totals merge_lanes(Totals own) {
  const Moments merged = merge_lanes<kLanes>(own.moments);
  own.recentre(merged);
  sum_pair<kLanes>(own.sum, own.product);
  return {merged, own.sum, own.product};
}

// With h the gradient at a normalised value n, what flows back through the statistics is
// -mean(h) - n mean(h n). Takes the sums of h and of h n, and one over their count, and gives a
// function of n.
template <bool kCentred>
DEVICE Coefficients correction_of(Real sum, Real product, Real share) {
  return {0, -product * share, kCentred ? -sum * share : 0, 0};
}
