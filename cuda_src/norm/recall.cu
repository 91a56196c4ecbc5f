// The table of coefficients of a norm that uses its running statistics.
#include "common/steps.cuh"

template <class Config>
struct Args {
  ARG Coefficients* table;  // [channel]
  View mean;
  View variance;
  View weight;
  View bias;
  ARG Real eps;
  ARG Index channels;
};

template <class Config>
DEVICE void run(const Args<Config>& args) {
  const Site site = {0, Index(ptx::block_index()) * Config::kThreads + ptx::thread_index(), 0};
  if (site.channel >= args.channels) {
    return;
  }
  const Real mean = Config::Mean::load_one(args.mean, site);
  const Real variance = Config::Variance::load_one(args.variance, site);
  const Real weight = Config::Weight::load_one(args.weight, site);
  const Real bias = Config::Bias::load_one(args.bias, site);
  args.table[site.channel] = coefficients_of({1, mean, 0, variance}, args.eps, weight, bias);
}
