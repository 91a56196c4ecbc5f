// The axes of a filter's value, weights and result.
//
// The last three are the depth, the rows and the columns. The others count stacks of planes.
#pragma once

#include "common/tensor.cuh"

constexpr Index kFilled = -1;

// Result i and tap t meet the value's element first + i + t.
struct Axis {
  ARG Index size;    // Of the value.
  ARG Index length;  // Of the result.
  ARG Index first;
  ARG Index taps;
  ARG Index x_stride;
  ARG Index out_stride;
  ARG Index tap_stride;     // In the weights, from tap to tap,
  ARG Index paired_stride;  // and from result to result.
  ARG int fills;            // Whether a constant stands outside.
  ARG Index mirror;         // Within a period, the sum of the two places of an element.
  Divisor period;           // 1 where the ends are repeated.
  // A launch cuts each axis into parts, and counts their combinations.
  Divisor parts;
  Divisor part_step;

  DEVICE bool holds(Index at) const {
    return at >= 0 && at < size;
  }

  // The element that stands at a place, or kFilled. Without kRepeats, that takes no branch.
  template <bool kRepeats>
  DEVICE Index source(Index at) const {
    if (!kRepeats || holds(at) || fills) {
      return holds(at) ? at : kFilled;
    }
    if (period.value == 1) {
      return at < 0 ? 0 : size - 1;
    }
    const Index rest = period.split(at < 0 ? -1 - at : at).remainder;
    const Index place = at < 0 ? Index(period.value) - 1 - rest : rest;
    return place < size ? place : mirror - place;
  }

  DEVICE Index part(Index combination) const {
    return parts.split(part_step.split(combination).quotient).remainder;
  }
};

// How far an element is from the start of its array, and what the steps' operands know it by.
struct Place {
  Index offset;
  Site site;
};

// Where one stack of planes starts in each array.
struct Stack {
  Index x = 0;
  Index out = 0;
  Index weights = 0;
  Index x_sample = 0;
  Index out_sample = 0;
};

template <class Config>
struct Frame {
  static constexpr int kRank = Config::kRank;
  static constexpr int kDepth = kRank - 3;

  Axis axes[kRank];

  DEVICE const Axis& depth() const {
    return axes[kRank - 3];
  }

  DEVICE const Axis& rows() const {
    return axes[kRank - 2];
  }

  DEVICE const Axis& columns() const {
    return axes[kRank - 1];
  }

  // The element that the first tap of a result meets, or kFilled.
  static DEVICE Index source(const Axis& axis, Index result) {
    return axis.source<Config::kRepeats>(axis.first + result);
  }

  DEVICE Stack stack(Index combination) const {
    Stack stack;
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const Axis& axis = axes[i];
      const Index at = axis.part(combination);
      stack.x += (axis.first + at) * axis.x_stride;
      stack.out += at * axis.out_stride;
      stack.weights += at * axis.paired_stride;
      stack.x_sample = stack.x_sample * axis.size + axis.first + at;
      stack.out_sample = stack.out_sample * axis.length + at;
    }
    return stack;
  }

  // For a filter along the leading axes too: the stack that one combination of their taps meets.
  // Returns false if it lies in the constant outside.
  DEVICE bool shift(Stack& stack, Index combination, Index taps) const {
    bool inside = true;
    stack = {};
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const Axis& axis = axes[i];
      const Index tap = taps % axis.taps;
      const Index at = source(axis, axis.part(combination) + tap);
      inside &= at != kFilled;
      stack.x += greater<Index>(at, 0) * axis.x_stride;
      stack.weights += axis.part(combination) * axis.paired_stride + tap * axis.tap_stride;
      stack.x_sample = stack.x_sample * axis.size + greater<Index>(at, 0);
      taps /= axis.taps;
    }
    return inside;
  }

  // Where one of the three is kFilled, the place is another element's, and not wanted.
  DEVICE Place in_value(const Stack& stack, Index plane, Index row, Index column) const {
    const bool wanted = !Config::kFills || (plane | row | column) >= 0;
    const auto inside = [](Index at) { return Config::kFills ? greater<Index>(at, 0) : at; };
    const Index sample = stack.x_sample * depth().size + inside(plane);
    const Index start =
        stack.x + inside(plane) * depth().x_stride + inside(column) * columns().x_stride;
    return {start + inside(row) * rows().x_stride, {sample, inside(row), inside(column), wanted}};
  }

  DEVICE Place in_result(const Stack& stack, Index plane, Index row, Index column) const {
    const bool wanted = plane < depth().length && row < rows().length && column < columns().length;
    const Index sample = stack.out_sample * depth().length + lesser(plane, depth().length - 1);
    return {stack.out + plane * depth().out_stride + row * rows().out_stride +
                column * columns().out_stride,
            {sample, lesser(row, rows().length - 1), column, wanted}};
  }
};
