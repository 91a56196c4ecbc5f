// A weight's gradient is a sum over samples and positions of two factors. The dense one is read at
// each position: it is the result's gradient, or the input of a transposed convolution. The other,
// the shifted one, is read where a tap reaches from there.
#pragma once

#include "conv/geometry.cuh"
#include "steps/steps.cuh"

template <class Input, class Pre, int kSpatialRank, Padding kPaddingMode, int kChannelRun>
struct Factor {
  static constexpr int kRank = kSpatialRank;
  static constexpr Padding kPadding = kPaddingMode;
  static constexpr int kRun = kChannelRun;
  using Raw = Bits<kRun * sizeof(Input)>;

  Geometry geometry;  // The dense factor's has one tap.
  Source source;
  Pre pre;

  DEVICE InputPlace locate(Point point) const {
    InputPlace place = locate_input<Factor>(geometry, point);
    place.offset = place.inside ? place.offset : 0;
    return place;
  }

  DEVICE const Input* address(Index sample, Index channel, Index offset) const {
    const Input* line = static_cast<const Input*>(source.data) + channel * source.channel_stride;
    return line + (sample * source.sample_stride + offset);
  }

  DEVICE Raw load(Index sample, Index channel, const InputPlace& place) const {
    return ptx::load_operand<sizeof(Raw)>(address(sample, channel, place.offset));
  }

  // Padding becomes zero after `pre`.
  DEVICE void finish(const Raw& raw, Index sample, Index channel, const InputPlace& place,
                     Real (&run)[kRun]) const {
    unpack_factors<Input>(raw, run);
    pre.apply({sample, channel, place.inner}, run);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      run[i] = place.inside ? run[i] : 0;
    }
  }
};

// Sums over parts of the batch, as [part][group][dense channel][tap][shifted channel].
struct Partials {
  ARG float* data;
  ARG float* dense_sums;  // With kSumsDense, for a bias: [row][group][dense channel].
  ARG Index groups;
  ARG Index channels;  // The dense ones of a group.
  ARG Index filter;    // Elements from one of those to the next.
  ARG Index tap;       // Likewise. It is a multiple of 4.

  DEVICE float* filters(int part, Index group) const {
    return data + (1ll * part * groups + group) * channels * filter;
  }

  DEVICE float* dense_row(int row, Index group) const {
    return dense_sums + (1ll * row * groups + group) * channels;
  }
};

// Those who read the same dense terms take turns to sum them.
class Rota {
 public:
  DEVICE Rota(int own, int members) : own(own), members(members), until(own) {}

  // Asked once for each step of the part.
  DEVICE bool takes_step() {
    const bool takes = until == 0;
    until = (takes ? members : until) - 1;
    return takes;
  }

  // Each warp of each member has one.
  DEVICE int row(int part, int warp, int warps) const {
    return (part * members + own) * warps + warp;
  }

 private:
  int own;
  int members;
  int until;
};

// Numbers the points of a box, columns first. Axes above kRank have size 1.
struct Numbering {
  Divisor planes;
  Divisor rows;
  Divisor columns;

  // Leaves in `number` how many whole boxes come before.
  template <int kRank, class Number>
  DEVICE Point take(Number& number) const {
    const auto next = [&](const Divisor& size) {
      const auto [outer, index] = size.split(number);
      number = outer;
      return Index(index);
    };
    const Index x = next(columns);
    const Index y = kRank >= 2 ? next(rows) : 0;
    const Index z = kRank >= 3 ? next(planes) : 0;
    return {z, y, x};
  }
};
