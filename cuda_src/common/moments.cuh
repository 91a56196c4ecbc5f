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

// Chan's formula. An empty side, whose mean is arbitrary, takes the other's.
DEVICE Moments merge(const Moments& a, const Moments& b) {
  const Real count = a.count + b.count;
  const Real mean = a.count > 0 ? a.mean : b.mean;
  const Real mean_rest = a.count > 0 ? a.mean_rest : b.mean_rest;
  const Real apart = (b.mean - mean) + (b.mean_rest - mean_rest);
  const Real distance = b.count > 0 ? apart : 0;
  const Real step = distance * (b.count * ptx::reciprocal(greater(count, Real(1))));
  return moments_about(count, mean, mean_rest + step,
                       a.squares + b.squares + distance * step * a.count);
}

// As a tree, whose branches can be worked on side by side.
template <int kCount>
DEVICE Moments merge_all(const Moments* moments) {
  if constexpr (kCount == 1) {
    return moments[0];
  } else {
    return merge(merge_all<kCount / 2>(moments),
                 merge_all<kCount - kCount / 2>(moments + kCount / 2));
  }
}

// Merges over each aligned group of kLanes lanes. All lanes of a group get the same bits.
template <int kLanes>
DEVICE Moments merge_lanes(Moments own) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const bool upper = ptx::lane_index() & distance;
    Moments low;
    Moments high;
    const auto exchange = [&](Real Moments::* field) {
      const Real other = ptx::shuffle_xor(own.*field, distance);
      low.*field = upper ? other : own.*field;
      high.*field = upper ? own.*field : other;
    };
    exchange(&Moments::count);
    exchange(&Moments::mean);
    exchange(&Moments::mean_rest);
    exchange(&Moments::squares);
    own = merge(low, high);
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

  // The moments of own_set(), over the values marked valid. If any is, the first lane's first value
  // must be. Without kCentred they are taken about zero, as RMS norm wants.
  template <bool kCentred = true, int kCount>
  static DEVICE Moments moments(const Real (&values)[kSets][kCount], const bool (&valid)[kCount]) {
    Real counts[1] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      counts[0] += valid[i];
    }
    return moments<kCentred>(values, valid, sum(counts));
  }

  // For a caller that knows how many values of a set are valid.
  template <bool kCentred = true, int kCount>
  static DEVICE Moments moments(const Real (&values)[kSets][kCount], const bool (&valid)[kCount],
                                Real count) {
    Real centres[kSets];
    Real offsets[kSets] = {};
    Real squares[kSets] = {};
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      centres[set] = kCentred ? centre_of(values[set], valid) : 0;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
#pragma unroll
      for (int set = 0; set < kSets; ++set) {
        const Real distance = valid[i] ? values[set][i] - centres[set] : 0;
        offsets[set] += distance;
        squares[set] += distance * distance;
      }
    }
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
  // A set's centre is the mean of half of the first lane's values. That is close enough to the true
  // mean for the correction above to lose six bits at most, even beside an outlier. It is summed as
  // distances from one of the values, so constant data gives its own value exactly.
  template <int kCount>
  static DEVICE Real centre_of(const Real (&values)[kCount], const bool (&valid)[kCount]) {
    constexpr int kTaken = kCount / 2 + 1;
    Real distances = 0;
#pragma unroll
    for (int i = kCount - 1; i > 0; i -= 2) {
      distances += valid[i] ? values[i] - values[0] : 0;
    }
    const Real centre = values[0] + distances * (Real(1) / kTaken);
    return kLanes == 1 ? centre
                       : ptx::shuffle(centre, ptx::lane_index() & ~((kLanes - 1) * kSpacing));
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
