// A weight's gradient is a sum over samples and positions of two factors. The dense one is read at
// each position: it is the result's gradient, or the input of a transposed convolution. The other,
// the shifted one, is read where a tap reaches from there.
//
// With kSumsDense or kSumsShifted a kernel also totals each channel of that factor, for a bias.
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
  ARG float* totals;  // For a bias: [row][group][channel of the summed factor].
  ARG Index groups;
  ARG Index channels;  // The dense ones of a group.
  ARG Index filter;    // Elements from one of those to the next.
  ARG Index tap;       // Likewise. It is a multiple of 4.

  DEVICE float* filters(int part, Index group) const {
    return data + (1ll * part * groups + group) * channels * filter;
  }

  DEVICE float* totals_row(int row, Index group, Index group_channels) const {
    return totals + (1ll * row * groups + group) * group_channels;
  }
};

template <class Config>
constexpr bool kSumsForBias = Config::kSumsDense || Config::kSumsShifted;

// Several pairs of a position and a tap read the same element of the shifted factor. For a bias it
// counts at the last of those positions. Without dilation, the first `stride` taps thus count at
// every position, and the others only at the axis' last.
//
// This is what counts of the elements that neighbouring positions read with neighbouring taps, by
// the distance from the first element. A window of taps must start at 0 or at `stride` or later.
// Where no two of its taps meet the same element, each may instead be asked about as `first_tap`.
struct Counted {
  Index begin;
  Index end;

  DEVICE Counted(const Axis& axis, Index first, Index positions, Index first_tap, Index taps) {
    const Index last = axis.output_size - 1 - first;
    begin = first_tap < axis.stride ? 0 : last * axis.stride;
    end = last < positions ? last * axis.stride + taps : positions * axis.stride;
  }

  DEVICE bool has(Index distance) const {
    return distance >= begin && distance < end;
  }
};

// The same rule for a few taps at one position, with a bit for each tap.
template <int kRank>
class CountedTaps {
 public:
  DEVICE void set(int bit, const Geometry& geometry, Point tap) {
    all |= 1u << bit;
    late_z |= unsigned(kRank >= 3 && tap.z >= geometry.depth.stride) << bit;
    late_y |= unsigned(kRank >= 2 && tap.y >= geometry.height.stride) << bit;
    late_x |= unsigned(tap.x >= geometry.width.stride) << bit;
  }

  DEVICE unsigned at(const Geometry& geometry, Point point) const {
    const auto passed = [](const Axis& axis, Index position, unsigned late) {
      return position == axis.output_size - 1 ? 0 : late;
    };
    return all &
           ~(passed(geometry.depth, point.z, late_z) | passed(geometry.height, point.y, late_y) |
             passed(geometry.width, point.x, late_x));
  }

 private:
  unsigned all = 0;
  unsigned late_z = 0;
  unsigned late_y = 0;
  unsigned late_x = 0;
};

// Those who read the same terms take turns to sum them.
class Rota {
 public:
  DEVICE Rota(int own, int members) : members(members), until(own) {}

  // Asked once for each step of the part.
  DEVICE bool takes_step() {
    const bool takes = until == 0;
    until = (takes ? members : until) - 1;
    return takes;
  }

  // Among the totals of all rotas, if each member has `rows` of them. After the same steps,
  // `until` still tells the members apart.
  DEVICE int row(int rota, int own_row, int rows) const {
    return (rota * members + until) * rows + own_row;
  }

 private:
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
