// Mean and spread of a set of values, in a form that merges without cancellation.
#pragma once

#include "common/index.cuh"
#include "ptx/math.cuh"
#include "ptx/thread.cuh"

struct alignas(16) Moments {
  Real count;
  Real mean;
  Real mean_rest;  // What rounding the mean lost. It matters when the spread is tiny beside it.
  Real squares;    // The sum of squared distances from the mean.
};

DEVICE Moments moments_about(Real count, Real centre, Real offset, Real squares) {
  const Real mean = centre + offset;
  const Real taken = mean - centre;
  return {count, mean, (centre - (mean - taken)) + (offset - taken), squares};
}

// Chan's formula. Either side may be empty.
DEVICE Moments merge(const Moments& a, const Moments& b) {
  const Real count = a.count + b.count;
  const Real distance = (b.mean - a.mean) + (b.mean_rest - a.mean_rest);
  const Real step = distance * (b.count * ptx::reciprocal(count));
  const Real squares = a.squares + b.squares + distance * step * a.count;
  const Moments both = moments_about(count, a.mean, a.mean_rest + step, squares);
  return b.count == 0 ? a : a.count == 0 ? b : both;
}

// Merges over each aligned group of kLanes lanes. All lanes of a group get the same bits.
template <int kLanes>
DEVICE Moments merge_lanes(Moments own) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const Moments other = {
        ptx::shuffle_xor(own.count, distance), ptx::shuffle_xor(own.mean, distance),
        ptx::shuffle_xor(own.mean_rest, distance), ptx::shuffle_xor(own.squares, distance)};
    const bool upper = ptx::lane_index() & distance;
    own = merge(upper ? other : own, upper ? own : other);
  }
  return own;
}

// kLanes lanes, kSpacing apart, that hold kSets sets of values between them. Each lane ends up
// responsible for one set, which takes fewer shuffles than telling every lane about every set.
template <int kLanes, int kSpacing = 1, int kSets = 1>
struct LaneGroup {
  static_assert(kSets <= kLanes && kLanes * kSpacing <= 32);

  static DEVICE int own_set() {
    return ptx::lane_index() / kSpacing % kSets;
  }

  // True in one lane for each set.
  static DEVICE bool leads() {
    return ptx::lane_index() / kSpacing % kLanes < kSets;
  }

  // The moments of own_set(), over the values marked valid. Without kCentred they are taken about
  // zero, as RMS norm wants.
  template <bool kCentred = true, int kCount>
  static DEVICE Moments moments(const Real (&values)[kSets][kCount], const bool (&valid)[kCount]) {
    Real counts[1] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      counts[0] += valid[i];
    }
    Real centres[kSets] = {};
    if constexpr (kCentred) {
      find_centres(values, valid, counts[0], centres);
    }
    Real offsets[kSets] = {};
    Real squares[kSets] = {};
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const Real distance = valid[i] ? values[set][i] - centres[set] : 0;
        offsets[set] += distance;
        squares[set] += distance * distance;
      }
    }
    const Real count = sum(counts);
    const Real square_sum = sum(squares);
    if constexpr (kCentred) {
      const Real offset_sum = sum(offsets);
      const Real offset = offset_sum * ptx::reciprocal(greater(count, Real(1)));
      const Real spread = ptx::max_or_nan(square_sum - offset_sum * offset, Real(0));
      return moments_about(count, own(centres), offset, spread);
    } else {
      return {count, 0, 0, square_sum};
    }
  }

 private:
  // A set's centre is the mean of one lane's share. That is close enough to the true mean for the
  // correction above to lose five bits at most. It is summed as distances from one of the values,
  // so constant data gives its own value exactly.
  template <int kCount>
  static DEVICE void find_centres(const Real (&values)[kSets][kCount], const bool (&valid)[kCount],
                                  Real count, Real (&centres)[kSets]) {
    const Real share = ptx::reciprocal(greater(count, Real(1)));
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      Real pivot = 0;
#pragma unroll
      for (int i = kCount - 1; i >= 0; --i) {
        pivot = valid[i] ? values[set][i] : pivot;
      }
      Real distances = 0;
#pragma unroll
      for (int i = 1; i < kCount; ++i) {
        distances += valid[i] ? values[set][i] - pivot : 0;
      }
      centres[set] = pivot + distances * share;
    }
    if constexpr (kLanes > 1) {
      const int source = ptx::first_lane_where(count > 0, members());
#pragma unroll
      for (int set = 0; set < kSets; ++set) {
        centres[set] = ptx::shuffle(centres[set], source < 0 ? ptx::lane_index() : source);
      }
    }
  }

  static DEVICE unsigned members() {
    unsigned mask = 0;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      mask |= 1u << i * kSpacing;
    }
    return mask << (ptx::lane_index() & ~((kLanes - 1) * kSpacing));
  }

  // terms[own_set()], without the run-time index that would move the array to local memory.
  template <int kStart = 0, int kStep = 1>
  static DEVICE Real own(const Real (&terms)[kSets]) {
    if constexpr (kStep == kSets) {
      return terms[kStart];
    } else {
      const Real lower = own<kStart, 2 * kStep>(terms);
      const Real upper = own<kStart + kStep, 2 * kStep>(terms);
      return ptx::lane_index() & kStep * kSpacing ? upper : lower;
    }
  }

  // While a lane holds several terms, it hands half of them over at each exchange.
  template <int kTerms, int kDistance = kSpacing>
  static DEVICE Real sum(const Real (&terms)[kTerms]) {
    if constexpr (kDistance == kLanes * kSpacing) {
      return terms[0];
    } else if constexpr (kTerms == 1) {
      const Real total[1] = {terms[0] + ptx::shuffle_xor(terms[0], kDistance)};
      return sum<1, kDistance * 2>(total);
    } else {
      const bool upper = ptx::lane_index() & kDistance;
      Real halved[kTerms / 2];
#pragma unroll
      for (int i = 0; i < kTerms / 2; ++i) {
        const Real kept = upper ? terms[2 * i + 1] : terms[2 * i];
        const Real given = upper ? terms[2 * i] : terms[2 * i + 1];
        halved[i] = kept + ptx::shuffle_xor(given, kDistance);
      }
      return sum<kTerms / 2, kDistance * 2>(halved);
    }
  }
};
