// The steps that a kernel applies to values on their way in or out.
#pragma once

#include "common/activations.cuh"
#include "common/tensor.cuh"

struct StepArgs {
  View operand;
  ARG Real first;
  ARG Real second;
};

template <Real (*kFunction)(Real, Real, Real)>
struct Map {
  template <int kCount>
  static DEVICE void apply(const StepArgs& args, Site, Real (&run)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      run[i] = kFunction(run[i], args.first, args.second);
    }
  }
};

// As Map, with the function's parameter read from an array.
template <Real (*kFunction)(Real, Real, Real), class Operand>
struct Combine {
  template <int kCount>
  static DEVICE void apply(const StepArgs& args, Site site, Real (&run)[kCount]) {
    Real operand[kCount];
    Operand::load(args.operand, site, operand);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      run[i] = kFunction(run[i], operand[i], 0);
    }
  }
};

// A norm, once its statistics are known. The mean is subtracted before scaling: folded into the
// shift, it would cancel against the data and take the result's digits with it.
struct alignas(16) Coefficients {
  Real mean;
  Real scale;
  Real shift;
  Real unused;

  DEVICE Real normalize(Real x) const {
    return (x - mean) * scale + shift;
  }
};

template <class Table>
struct Normalize {
  template <int kCount>
  static DEVICE void apply(const StepArgs& args, Site site, Real (&run)[kCount]) {
    const Coefficients* first = Table::address(args.operand, site);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Coefficients* own = first + i * Table::run_stride(args.operand);
      run[i] =
          bit_cast<Coefficients>(ptx::load_operand<sizeof(Coefficients)>(own)).normalize(run[i]);
    }
  }
};

// Steps in order. Operands are read without a condition, so `site` must exist even when the
// values are junk that the caller will drop.
template <class... Steps>
struct Chain {
  static constexpr int kLength = sizeof...(Steps);

  StepArgs steps[kLength > 0 ? kLength : 1];

  template <int kCount>
  DEVICE void apply([[maybe_unused]] Site site, Real (&run)[kCount]) const {
    [[maybe_unused]] int index = 0;
    (Steps::apply(steps[index++], site, run), ...);
  }
};
