// Moves running statistics toward those just measured. Instance norm measures one set for each
// sample, and their average counts.
#include "common/moments.cuh"
#include "common/tensor.cuh"

template <class Config>
struct Args {
  ARG const Moments* totals;  // [set][channel]
  View mean;
  View variance;
  ARG Real momentum;
  ARG Index sets;
  ARG Index channels;
};

template <class Running>
DEVICE void blend(const View& view, Site site, Real measured, Real momentum) {
  const Real blended[1] = {(1 - momentum) * Running::load_one(view, site) + momentum * measured};
  Running::store_if(true, view, Running::address(view, site), blended);
}

template <class Config>
DEVICE void run(const Args<Config>& args) {
  const Site site = {0, Index(ptx::block_index()) * Config::kThreads + ptx::thread_index(), 0};
  if (site.channel >= args.channels) {
    return;
  }
  double means = 0;
  double variances = 0;
  for (Index set = 0; set < args.sets; ++set) {
    const Moments total = args.totals[set * args.channels + site.channel];
    means += total.mean;
    variances += total.squares / (total.count - 1);
  }
  blend<typename Config::Mean>(args.mean, site, means / args.sets, args.momentum);
  blend<typename Config::Variance>(args.variance, site, variances / args.sets, args.momentum);
}
