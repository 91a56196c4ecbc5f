// Softmax and norms of lines whose values all lie in the registers of some threads.
#pragma once

#include "common/moments.cuh"
#include "shapes/reductions.cuh"

// How often the threads of a line exchange totals, at most.
constexpr int kMostTurns = 3;

// A thread has kRows values of each of kLines lines. Rows that do not exist hold minus infinity.
// `Sharers::merge<kKind>(totals, turn)` gives every thread of a line the totals of all.
template <int kRows, int kLines, class Sharers>
class HeldLines {
 public:
  DEVICE HeldLines(Real (&values)[kRows][kLines], const bool (&exists)[kRows],
                   const Sharers& sharers)
      : values(values), exists(exists), sharers(sharers) {}

  template <Kind kKind>
  DEVICE void rescale(Real length, Real eps) {
    if constexpr (kKind == kSoftmax) {
      softmax();
    } else {
      Real units[kLines];
      kKind == kLayerNorm ? centre(length, units) : fit(units);
      divide_by_deviation(length, eps, units);
    }
  }

 private:
  // Beyond this the sum of a line's squares might overflow.
  static constexpr Real kLarge = 0x1p40;
  // Values times this can be subtracted and summed along a line.
  static constexpr Real kSmall = 0x1p-16;

  DEVICE void softmax() {
    Real largest[kLines];
    total<kMax>(largest, 0, [&](int row, int line) { return values[row][line]; });
    change([&](Real value, int line) { return quick_exponential(value - largest[line]); });
    Real sums[kLines];
    total<kSum>(sums, 1, [&](int row, int line) { return values[row][line]; });
    change([&](Real value, int line) { return value * ptx::reciprocal(sums[line]); });
  }

  // Leaves the distances from the mean, times a unit. The mean is summed as distances from the
  // largest value, so constant data gives zeros. None is more than `length` times their mean.
  DEVICE void centre(Real length, Real (&units)[kLines]) {
    Real largest[kLines];
    total<kMax>(largest, 0, [&](int row, int line) { return values[row][line]; });
    Real sums[kLines];
    total<kSum>(sums, 1, [&](int row, int line) {
      return exists[row] ? values[row][line] * kSmall - largest[line] * kSmall : 0;
    });
    Real means[kLines];
    Real rests[kLines];
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      const Real offset = sums[line] * ptx::reciprocal(length);
      means[line] = largest[line] * kSmall + offset;
      rests[line] = offset - (means[line] - largest[line] * kSmall);
      units[line] = fabs(offset) > kLarge * kSmall ? kShrink : 1;
    }
    change([&](Real value, int line) {
      return (value * kSmall - means[line] - rests[line]) * (units[line] * (1 / kSmall));
    });
  }

  DEVICE void fit(Real (&units)[kLines]) {
    total<kMax>(units, 1,
                [&](int row, int line) { return exists[row] ? fabs(values[row][line]) : 0; });
#pragma unroll
    for (Real& unit : units) {
      unit = unit > kLarge ? kShrink : 1;
    }
    change([&](Real value, int line) { return value * units[line]; });
  }

  DEVICE void divide_by_deviation(Real length, Real eps, const Real (&units)[kLines]) {
    Real scales[kLines];
    total<kSum>(scales, 2, [&](int row, int line) {
      return exists[row] ? values[row][line] * values[row][line] : 0;
    });
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      const Real variance = scales[line] * ptx::reciprocal(length);
      scales[line] = ptx::reciprocal_root(variance + eps * units[line] * units[line]);
    }
    change([&](Real value, int line) { return value * scales[line]; });
  }

  // It starts with the last row, which makes the assembler issue all loads before it waits for any.
  template <Kind kKind, class Term>
  DEVICE void total(Real (&totals)[kLines], int turn, Term term) const {
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      totals[line] = term(kRows - 1, line);
#pragma unroll
      for (int row = kRows - 2; row >= 0; --row) {
        totals[line] = combined<kKind>(totals[line], term(row, line));
      }
    }
    sharers.template merge<kKind>(totals, turn);
  }

  template <class Change>
  DEVICE void change(Change changed) {
#pragma unroll
    for (int i = 0; i < kRows * kLines; ++i) {
      values[i / kLines][i % kLines] = changed(values[i / kLines][i % kLines], i % kLines);
    }
  }

  Real (&values)[kRows][kLines];
  const bool (&exists)[kRows];
  const Sharers& sharers;
};
