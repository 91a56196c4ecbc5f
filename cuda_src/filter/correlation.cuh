// A filter with a weight for each offset, and its definition: one result, summed tap by tap.
//
// The fast kernels multiply by zeros that the definition does not, which would spread a NaN. So
// they take every result that is not finite from here.
#pragma once

#include "filter/elements.cuh"

template <class Config>
struct Weights {
  static constexpr int kParts = Config::kWeightParts;

  ARG const void* data;
  ARG Real imaginary_sign;
  ARG Real least;  // One that is no larger is left out.

  template <class Value>
  DEVICE Number<kParts, Value> read(Index offset, bool wanted = true) const {
    auto weight =
        number_of<kParts, Value>(load_element<typename Config::Weight>(data, offset, wanted));
    if constexpr (kParts == 2) {
      weight.part[1] *= imaginary_sign;
    }
    return weight;
  }

  template <class Value>
  DEVICE bool skips(const Number<kParts, Value>& weight) const {
    return fabs(weight.part[0]) <= least && fabs(weight.part[kParts - 1]) <= least;
  }

  DEVICE Number<kParts> read_or_zero(Index offset, bool wanted) const {
    const Number<kParts> weight = read<Real>(offset, wanted);
    return skips(weight) ? Number<kParts>{} : weight;
  }
};

template <class Config>
struct Correlation {
  static constexpr int kRank = Config::kRank;
  static constexpr int kParts = greater(Config::kInputParts, Config::kWeightParts);

  Frame<Config> frame;
  Source<Config> x;
  Weights<Config> weights;

  // In float64, since one thread may add very many terms.
  DEVICE Number<kParts> sum(const Index (&result)[kRank]) const {
    Number<kParts, double> total = {};
    visit(result, [&](const Place& place, Index weight_offset) {
      const auto weight = weights.template read<double>(weight_offset);
      if (!weights.skips(weight)) {
        multiply_add(widened<double>(x.read(place)), weight, total);
      }
      return total.part[0] == total.part[0] || total.part[kParts - 1] == total.part[kParts - 1];
    });
    return widened<Real>(total);
  }

  DEVICE Number<kParts> sum(Index combination, Index plane, Index row, Index column) const {
    Index result[kRank];
#pragma unroll
    for (int i = 0; i < kRank - 3; ++i) {
      result[i] = frame.axes[i].part(combination);
    }
    result[kRank - 3] = plane;
    result[kRank - 2] = row;
    result[kRank - 1] = column;
    return sum(result);
  }

  DEVICE unsigned long long integer_sum(const Index (&result)[kRank]) const {
    unsigned long long total = 0;
    visit(result, [&](const Place& place, Index weight_offset) {
      const unsigned long long value =
          place.site.wanted ? convert<long long>(x.load(place)) : truncated(x.fill[0]);
      total += value * weights.template read<long long>(weight_offset).part[0];
      return true;
    });
    return total;
  }

 private:
  template <class To, int kCount, class From>
  static DEVICE Number<kCount, To> widened(const Number<kCount, From>& number) {
    Number<kCount, To> result;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      result.part[i] = number.part[i];
    }
    return result;
  }

  // Calls `term` with the places of each tap, for as long as it returns true.
  template <int kAxis = 0, class Term>
  DEVICE bool visit(const Index (&result)[kRank], const Term& term, const Place& outer = {0, {}},
                    Index weight_offset = 0) const {
    if constexpr (kAxis == kRank) {
      return term(outer, weight_offset);
    } else {
      const Axis& axis = frame.axes[kAxis];
      const Index start = axis.first + result[kAxis];
      const bool clips = axis.fills && x.fills_with_zero();
      const Index end = clips ? lesser(axis.taps, axis.size - start) : axis.taps;
      weight_offset += result[kAxis] * axis.paired_stride;
#pragma unroll 1
      for (Index tap = clips ? greater<Index>(-start, 0) : 0; tap < end; ++tap) {
        const Place place = moved<kAxis>(outer, frame.source(axis, result[kAxis] + tap));
        if (!visit<kAxis + 1>(result, term, place, weight_offset + tap * axis.tap_stride)) {
          return false;
        }
      }
      return true;
    }
  }

  template <int kAxis>
  DEVICE Place moved(Place place, Index source) const {
    const Axis& axis = frame.axes[kAxis];
    const Index at = greater<Index>(source, 0);
    place.offset += at * axis.x_stride;
    place.site.wanted &= source != kFilled;
    if constexpr (kAxis < kRank - 2) {
      place.site.sample = place.site.sample * axis.size + at;
    } else {
      (kAxis == kRank - 2 ? place.site.channel : place.site.inner) = at;
    }
    return place;
  }
};
