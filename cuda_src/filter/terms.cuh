// What separable.cu computes: terms, each a pass along the rows, the columns and the depth.
//
// They arrive as types, and are read in unrolled loops, so that no kernel branches on them.
#pragma once

#include "filter/elements.cuh"

struct Pass {
  int skipped;  // Places of its axis's window.
  int count;    // With no taps, the next element is passed on.
  int first;    // In the kernel's list of taps.
  bool equal;   // Then one tap stands for all, and multiplies the finished sum.
  bool rounds;

  DEVICE int last() const {
    return skipped + greater(count, 1) - 1;
  }

  // Adds the element at a place of the window to the sum of the places before.
  DEVICE Real step(const Real* taps, int place, Real value, Real sum) const {
    if (place < skipped || place > last()) {
      return sum;
    }
    if (equal) {
      const Real total = place == skipped ? value : sum + value;
      return place == last() ? total * taps[first] : total;
    }
    const Real tap = count ? taps[first + place - skipped] : 1;
    return place == skipped ? tap * value : sum + tap * value;
  }
};

// Terms with the same pass along the rows share its result, the sheet.
struct Term {
  int sheet;
  Pass columns;
  Pass depth;
};

template <int kSkipped, int kCount, int kFirst, bool kEqual, bool kRounds>
struct PassOf {
  static DEVICE Pass get() {
    return {kSkipped, kCount, kFirst, kEqual, kRounds};
  }
};

template <int kSheet, class Columns, class Depth>
struct TermOf {
  static DEVICE Term get() {
    return {kSheet, Columns::get(), Depth::get()};
  }
};

template <class First, class... Others>
struct List {
  static constexpr int kCount = 1 + sizeof...(Others);

  static DEVICE auto at(int index) {
    if constexpr (kCount > 1) {
      return index == 0 ? First::get() : List<Others...>::at(index - 1);
    } else {
      return First::get();
    }
  }
};

// Runs hold complex numbers as neighbouring parts.
template <int kParts, int kCount>
DEVICE void square(Real (&run)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; i += kParts) {
    const Real real = run[i];
    run[i] = real * real;
    if constexpr (kParts == 2) {
      run[i] -= run[i + 1] * run[i + 1];
      run[i + 1] *= 2 * real;
    }
  }
}

template <int kParts, int kCount>
DEVICE void take_root(Real (&run)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; i += kParts) {
    if constexpr (kParts == 1) {
      run[i] = sqrt(run[i]);
    } else {
      const Real larger = sqrt((hypot(run[i], run[i + 1]) + fabs(run[i])) / 2);
      const Real smaller = larger == 0 ? 0 : fabs(run[i + 1]) / (2 * larger);
      run[i + 1] = copysign(run[i] < 0 ? larger : smaller, run[i + 1]);
      run[i] = run[i] < 0 ? smaller : larger;
    }
  }
}
