// Taking the moments of values that lie in the registers of a warp.
#pragma once

#include "common/moments.cuh"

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
    return within_range<kLanes>([&](Real own_unit) {
      Real units[kSets];
#pragma unroll
      for (int set = 0; set < kSets; ++set) {
        units[set] = kSets == 1 ? own_unit : from_member(own_unit, set);
      }
      return moments_in<kCentred>(units, values, valid, count);
    });
  }

  // As `moments`, whichever of the values are valid.
  template <int kCount>
  static DEVICE Moments moments_of_any(const Real (&values)[kSets][kCount],
                                       const bool (&valid)[kCount]) {
    static_assert(kLanes * kSpacing == 32);
    bool any = false;
    Real pivoted[kSets][kCount + 1] = {};
    bool counted[kCount + 1] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      any |= valid[i];
      counted[i + 1] = valid[i];
#pragma unroll
      for (int set = 0; set < kSets; ++set) {
        pivoted[set][0] = valid[i] ? values[set][i] : pivoted[set][0];
        pivoted[set][i + 1] = values[set][i];
      }
    }
    const unsigned members = ~0u / ((1u << kSpacing) - 1) << ptx::lane_index() % kSpacing;
    const int holder = ptx::lowest_bit((ptx::lanes_where(any) & members) | 1u << 31);
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      pivoted[set][0] = ptx::shuffle(pivoted[set][0], holder);
    }
    return moments(pivoted, counted);
  }

  // That of own_set(). While a lane holds several terms, it hands half of them over at each
  // exchange.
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

 private:
  template <bool kCentred, int kCount>
  static DEVICE Moments moments_in(const Real (&units)[kSets], const Real (&values)[kSets][kCount],
                                   const bool (&valid)[kCount], Real count) {
    const Real share = ptx::reciprocal(greater(count, Real(1)));
    Real centres[kSets] = {};
    if constexpr (kCentred) {
      find_centres(units, values, valid, share, centres);
    }
    Real offsets[kSets] = {};
    Real squares[kSets] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
#pragma unroll
      for (int set = 0; set < kSets; ++set) {
        const Real distance =
            valid[i] ? scaled_distance(values[set][i], units[set], centres[set]) : 0;
        offsets[set] += distance;
        squares[set] += distance * distance;
      }
    }
    const Real square_sum = sum(squares);
    if constexpr (kCentred) {
      const Real offset_sum = sum(offsets);
      const Real offset = offset_sum * share;
      const Real spread = ptx::max_or_nan(square_sum - offset_sum * offset, Real(0));
      return moments_about(count, own(centres), offset, spread);
    } else {
      return {count, 0, 0, square_sum};
    }
  }

  // A first estimate of each mean, which the second round corrects. It is summed as distances from
  // one of the values, so constant data gives its own value exactly. The sum starts with the last
  // value, which makes the assembler issue all of a row's loads before it waits for any.
  template <int kCount>
  static DEVICE void find_centres(const Real (&units)[kSets], const Real (&values)[kSets][kCount],
                                  const bool (&valid)[kCount], Real share, Real (&centres)[kSets]) {
    Real distances[kSets] = {};
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      centres[set] = from_member(values[set][0], 0) * units[set];
#pragma unroll
      for (int i = kCount - 1; i >= 0; --i) {
        distances[set] += valid[i] ? scaled_distance(values[set][i], units[set], centres[set]) : 0;
      }
    }
    const Real offset = sum(distances) * share;
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      centres[set] += kSets == 1 ? offset : from_member(offset, set);
    }
  }

  static DEVICE Real from_member(Real value, int member) {
    const int first_lane = ptx::lane_index() & ~((kLanes - 1) * kSpacing);
    return kLanes == 1 ? value : ptx::shuffle(value, first_lane + member * kSpacing);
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
};
