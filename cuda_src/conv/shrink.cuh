// The start of a pool or a reduction, taken before the convolution's result would be stored.
#pragma once

#include "conv/patch.cuh"
#include "conv/phases.cuh"
#include "shapes/reductions.cuh"

// What a kernel combines. The totals of kAllPositions go to the partials. Over kAllChannels a
// softmax or a norm is finished.
enum Scope { kNothing, kAllPositions, kWindows, kSomeChannels, kAllChannels };

struct PooledAxis {
  ARG Index windows;
  ARG Index step;          // In the inner index of what is stored.
  ARG Index place_stride;  // Likewise, from one phase's place to the next.
};

template <class Config>
struct Shrinker {
  typename Config::After after;  // The steps on each window's total.
  PooledAxis depth;
  PooledAxis height;
  PooledAxis width;
  ARG Index first_window;
  ARG Real share;  // Turns a sum into a mean.
  ARG Real eps;

  // It is not wanted if the pool has no such window.
  DEVICE Site site_of(Index sample, Index channel, Point window, const Phase& phase) const {
    const Index first =
        first_window + phase.place.z * depth.place_stride + phase.place.y * height.place_stride;
    const Index inner = first + window.z * depth.step + window.y * height.step + window.x;
    const bool exists = window.z < depth.windows && window.y < height.windows &&
                        window.x < width.windows && phase.has<Config>({window.z, window.y, 0});
    return {sample, channel, inner, exists};
  }

  // For the channels from that of `first`, less those from `channel_end`.
  template <int kChannels>
  DEVICE void store(const View& out, const Real (&totals)[kChannels], Site first,
                    Index channel_end) const {
    using Output = typename Config::Output;
    constexpr int kRun = Config::kOutputRun;
#pragma unroll
    for (int c = 0; c < kChannels; c += kRun) {
      const bool exists = Config::kWholePatches || first.channel + c < channel_end;
      const Site site = {first.sample, exists ? first.channel + c : channel_end - kRun, first.inner,
                         first.wanted && exists};
      Real run[kRun];
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        run[i] = totals[c + i] * share;
      }
      after.apply(site, run);
      Output::store_if(site.wanted, out, Output::address(out, site), run);
    }
  }
};

template <class Config>
constexpr Scope kScopeOf = Config::ShrinkSettings::kScope;

template <class Config>
constexpr Kind kKindOf = Config::ShrinkSettings::kKind;

// Whether the result is stored at its full size.
template <class Config>
constexpr bool kKeepsResult = Config::ShrinkSettings::kKeeps;

// Of the values that `is_valid`.
template <Kind kKind, int kCount, class Value, class IsValid>
DEVICE Real total_of(Value value, IsValid is_valid) {
  Real total = is_valid(0) ? value(0) : neutral<kKind>();
#pragma unroll
  for (int i = 1; i < kCount; ++i) {
    const Real with_next = combined<kKind>(total, value(i));
    total = is_valid(i) ? with_next : total;
  }
  if constexpr (kKind == kLogsumexp) {
    const Real shift = fmin(fmax(total, -kLargestReal), kLargestReal);  // inf - inf would be NaN.
    const auto power = [&](int i) { return quick_exponential(value(i) - shift); };
    return shift + log(total_of<kSum, kCount>(power, is_valid));
  } else {
    return total;
  }
}

// Of kLanes lanes that are kSpacing apart.
template <Kind kKind, int kLanes, int kSpacing = 1>
DEVICE Real total_of_lanes(Real total) {
#pragma unroll
  for (int distance = kSpacing; distance < kLanes * kSpacing; distance *= 2) {
    total = combined<kKind>(total, ptx::shuffle_xor(total, distance));
  }
  return total;
}

// Element `index` of a row in shared memory that starts on a multiple of kAligned elements. The
// compiler merges the reads of one pack, which keeps the windows of a warp out of each other's
// banks.
template <int kAligned>
DEVICE Real shared_element(int row_offset, int index) {
  constexpr int kRun = kAligned % 4 == 0 ? 4 : kAligned % 2 == 0 ? 2 : 1;
  using Run = Bits<kRun * sizeof(Real)>;
  Real run[kRun];
  unpack<Real>(Run(shared_at<Run>(row_offset + index / kRun * sizeof(Run))), run);
  return run[index % kRun];
}
