// The steps that a kernel applies to values on their way in or out.
#pragma once

#include "common/activations.cuh"
#include "common/moments.cuh"
#include "common/tensor.cuh"

struct StepArgs {
  View operand;
  ARG Real first;
  ARG Real second;
};

// A step first fetches its kOperands runs of operands, and is later applied with them.
template <Real (*kFunction)(Real, Real, Real)>
struct Map {
  static constexpr int kOperands = 0;

  template <int kCount>
  static DEVICE void fetch(const StepArgs&, Site, Real (*)[kCount]) {}

  template <int kCount>
  static DEVICE void apply(const StepArgs& args, const Real (*)[kCount], Real (&run)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      run[i] = kFunction(run[i], args.first, args.second);
    }
  }
};

// As Map, with the function's parameter read from an array.
template <Real (*kFunction)(Real, Real, Real), class Operand>
struct Combine {
  static constexpr int kOperands = 1;

  template <int kCount>
  static DEVICE void fetch(const StepArgs& args, Site site, Real (*operands)[kCount]) {
    Operand::load(args.operand, site, operands[0]);
  }

  template <int kCount>
  static DEVICE void apply(const StepArgs&, const Real (*operands)[kCount], Real (&run)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      run[i] = kFunction(run[i], operands[0][i], 0);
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

DEVICE Coefficients coefficients_of(const Moments& moments, Real eps, Real weight, Real bias) {
  const Real scale = weight / sqrt(moments.squares / moments.count + eps);
  return {moments.mean, scale, bias - moments.mean_rest * scale, 0};
}

template <class Table>
struct Normalize {
  static constexpr int kOperands = 3;

  template <int kCount>
  static DEVICE void fetch(const StepArgs& args, Site site, Real (*operands)[kCount]) {
    const Coefficients* first = Table::address(args.operand, site);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const auto own = bit_cast<Coefficients>(ptx::load_operand<sizeof(Coefficients)>(
          first + i * Table::run_stride(args.operand), Table::needs(site)));
      operands[0][i] = own.mean;
      operands[1][i] = own.scale;
      operands[2][i] = own.shift;
    }
  }

  template <int kCount>
  static DEVICE void apply(const StepArgs&, const Real (*operands)[kCount], Real (&run)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      run[i] = Coefficients{operands[0][i], operands[1][i], operands[2][i]}.normalize(run[i]);
    }
  }
};

// Steps in order. A kernel that has something to do while operands arrive fetches them early.
template <class... Steps>
struct Chain {
  template <int kCount>
  struct Fetched {
    Real operands[(Steps::kOperands + ... + 1)][kCount];
  };

  StepArgs steps[sizeof...(Steps) > 0 ? sizeof...(Steps) : 1];

  template <int kCount>
  DEVICE void fetch([[maybe_unused]] Site site, Fetched<kCount>& fetched) const {
    [[maybe_unused]] const StepArgs* args = steps;
    [[maybe_unused]] auto* operands = fetched.operands;
    ((Steps::fetch(*args++, site, operands), operands += Steps::kOperands), ...);
  }

  template <int kCount>
  DEVICE void finish(const Fetched<kCount>& fetched, Real (&run)[kCount]) const {
    [[maybe_unused]] const StepArgs* args = steps;
    [[maybe_unused]] const auto* operands = fetched.operands;
    ((Steps::apply(*args++, operands, run), operands += Steps::kOperands), ...);
  }

  template <int kCount>
  DEVICE void apply(Site site, Real (&run)[kCount]) const {
    Fetched<kCount> fetched;
    fetch(site, fetched);
    finish(fetched, run);
  }
};
