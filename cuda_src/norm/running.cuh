// Running statistics, which move toward those just measured.
#pragma once

#include "common/moments.cuh"
#include "common/tensor.cuh"

template <class Config>
struct Running {
  View mean;
  View variance;
  ARG Real momentum;

  // With several sets, their average counts.
  DEVICE void update(Index channel, const Moments* totals, Index sets, Index pitch) const {
    const double share = 1.0 / sets;
    double means = 0;
    double variances = 0;
    for (Index set = 0; set < sets; ++set) {
      const Moments total = totals[set * pitch];
      const double back = total.ratio_to(1);
      means += (double(total.mean) + total.mean_rest) * share;
      variances += fabs(total.squares) / (total.count - 1) * share * back * back;
    }
    blend<typename Config::Mean>(mean, {0, channel, 0}, means);
    blend<typename Config::Variance>(variance, {0, channel, 0}, variances);
  }

 private:
  template <class Statistic>
  DEVICE void blend(const View& view, Site site, double measured) const {
    const double running = Statistic::template load_one<double>(view, site);
    const double blended[1] = {(1 - double(momentum)) * running + momentum * measured};
    Statistic::store_if(true, view, Statistic::address(view, site), blended);
  }
};
