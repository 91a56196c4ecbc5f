// Over each part of each channel, the sum of a gradient, and of its product with a value.
// These are the gradients of what was added and multiplied there, and what a norm's gradient needs.
//
// The same pass can take the value's moments (kMeasures), and its products are then those with the
// distance from the part's mean. It can also store the gradient that flows on.
// The steps give all three.
#include "common/lane_group.cuh"
#include "grad/totals.cuh"
#include "norm/lines.cuh"
#include "steps/steps.cuh"

template <class Config>
struct Args {
  View x;
  typename Config::Steps steps;
  ARG typename Config::Sum* sums;
  ARG typename Config::Product* products;
  ARG Moments* partials;
  View out;
  Lines<Config> lines;
};

template <class Config>
DEVICE Totals merged(Totals first, Totals second) {
  if constexpr (Config::kMeasures) {
    const Moments moments = merge(first.moments, second.moments);
    first.recentre(moments);
    second.recentre(moments);
    first.moments = moments;
  }
  first.sum += second.sum;
  first.product += second.product;
  return first;
}

// To one lane's share of one part of a channel. The moments are those of all the part's lanes.
template <class Config, int kCount>
DEVICE void add(Totals& totals, const Real (&gradients)[kCount], const Real (&values)[1][kCount],
                const bool (&valid)[kCount]) {
  Totals recent = {};
  if constexpr (Config::kMeasures) {
    recent.moments = LaneGroup<Config::kLanes>::template moments<Config::kCentred>(values, valid);
  }
  const Real unit = recent.moments.unit();
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const Real distance = scaled_distance(values[0][i], unit, recent.moments.mean * unit);
    recent.sum += valid[i] ? gradients[i] : 0;
    recent.product += valid[i] ? gradients[i] * distance : 0;
  }
  totals = merged<Config>(totals, recent);
}

template <class Config>
DEVICE void run(const Args<Config>& args) {
  using Output = typename Config::Output;
  constexpr int kRun = Config::kRun;
  constexpr int kChannels = Config::kAcrossChannels ? kRun : 1;
  constexpr int kSpan = kRun / kChannels;  // Positions of the line in one run.
  constexpr int kCount = Config::kRuns * kSpan;
  const Lines<Config>& lines = args.lines;

  const Part part = lines.own_part();
  const int round = lines.sharers() * kSpan;

  Totals totals[kChannels] = {};
  for (Index done = 0; done < lines.part_length; done += Config::kRuns * round) {
    const Index start = lines.start_of(part, done, Config::kRuns * round) + part.sharer * kSpan;
    Site sites[Config::kRuns];
    Real runs[Config::kRuns][kRun];
    typename Config::Steps::template Fetched<kRun> operands[Config::kRuns];
#pragma unroll
    for (int r = 0; r < Config::kRuns; ++r) {
      sites[r] = lines.site(part, start + r * round);
      Config::Input::load(args.x, sites[r], runs[r]);
      args.steps.fetch(sites[r], operands[r]);
    }
    Real gradients[kChannels][kCount];
    Real values[kChannels][1][kCount];
    bool valid[kCount];
#pragma unroll
    for (int r = 0; r < Config::kRuns; ++r) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const auto results = args.steps.results(runs[r][i], operands[r], i);
        gradients[i / kSpan][r * kSpan + i % kSpan] = results.value[0];
        values[i / kSpan][0][r * kSpan + i % kSpan] = results.value[1];
        runs[r][i] = results.value[2];
        valid[r * kSpan + i % kSpan] = sites[r].wanted;
      }
      if constexpr (Config::kStoresGradient) {
        Output::store_if(sites[r].wanted, args.out, Output::address(args.out, sites[r]), runs[r]);
      }
    }
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      add<Config>(totals[c], gradients[c], values[c], valid);
    }
  }

  if constexpr (Config::kAcrossChannels) {
    lines.merge_rows(part, totals, [](Totals a, Totals b) { return merged<Config>(a, b); });
  }
  const bool leads = !part.spare && part.sharer == 0;
#pragma unroll
  for (int c = 0; c < kChannels; ++c) {
    sum_pair<Config::kLanes>(totals[c].sum, totals[c].product);
    if (Config::kStoresSums && leads) {
      args.sums[lines.place(part) + c] = from_real<typename Config::Sum>(totals[c].sum);
    }
    if (Config::kStoresProducts && leads) {
      args.products[lines.place(part) + c] = from_real<typename Config::Product>(totals[c].product);
    }
    if (Config::kMeasures && leads) {
      args.partials[lines.place(part) + c] = totals[c].moments;
    }
  }
}
