// The table of a `through_moments` step, from the sums of a group's gradient.
//
// Products that were taken before the statistics were known (kLate) become those with the
// normalised value here, and are stored if the weight's gradient needs them (kRewrites).
//
// A batch norm's group is one channel of all samples, so its sums are the gradients of the norm's
// bias and weight too.
#include "grad/totals.cuh"

template <class Config>
struct Args {
  ARG const Real* sums;  // [set][part][channel], of the gradient after the norm's weight
  ARG Real* products;
  ARG const Moments* partials;
  ARG const Coefficients* norm;  // [set][channel]
  ARG Coefficients* table;
  ARG typename Config::Sum* bias_gradient;  // This and the next may be null.
  ARG typename Config::Product* weight_gradient;
  View weight;
  ARG long long count;  // Of one group's elements.
  ARG Index total_groups;
  ARG Index channels;
  ARG Index pitch;  // From one part of the sums to the next.
  ARG long long parts;
  Divisor groups;
  Divisor group_channels;
};

template <class Config>
DEVICE void run(const Args<Config>& args) {
  constexpr int kMembers = Config::kGroupThreads;  // At most a warp.
  const int member = ptx::thread_index() % kMembers;
  const Index own =
      Index(ptx::block_index()) * (Config::kThreads / kMembers) + ptx::thread_index() / kMembers;
  const auto [set, group] = args.groups.split(lesser(own, args.total_groups - 1));
  const Index group_channels = args.group_channels.value;
  const Index first_channel = group * group_channels;

  const Coefficients norm = args.norm[set * args.channels + first_channel];
  const auto weight_of = [&](Index channel) {
    return Config::Weight::load_one(args.weight, {0, channel, 0});
  };

  Real sum = 0;
  Real product = 0;
  const long long terms = own < args.total_groups ? args.parts * group_channels : 0;
#pragma unroll 8
  for (long long i = member; i < terms; i += kMembers) {
    const auto [part, in_group] = args.group_channels.split(i);
    const Index channel = first_channel + in_group;
    const long long place = (set * args.parts + part) * args.pitch + channel;
    const Real weight = Config::kPooled ? 1 : weight_of(channel);
    const Real own_sum = args.sums[place];
    Real own_product = args.products[place];
    if constexpr (Config::kLate) {
      const Moments own_moments = args.partials[place];
      own_product = own_product * own_moments.ratio_to(norm.unit) * norm.scale;
      own_product += Config::kCentred ? own_sum * norm.normalize(own_moments.mean) : 0;
      if constexpr (Config::kRewrites) {
        args.products[place] = own_product;
      }
    }
    sum += weight * own_sum;
    product += weight * own_product;
  }
  sum_pair<kMembers>(sum, product);
  if constexpr (Config::kPooled) {
    const bool leads = member == 0 && own < args.total_groups;
    if (leads && args.bias_gradient != nullptr) {
      args.bias_gradient[own] = from_real<typename Config::Sum>(sum);
    }
    if (leads && args.weight_gradient != nullptr) {
      args.weight_gradient[own] = from_real<typename Config::Product>(product);
    }
    sum *= weight_of(first_channel);
    product *= weight_of(first_channel);
  }

  const Coefficients correction =
      correction_of<Config::kCentred>(sum, product, Real(1) / args.count);
  for (Index i = member; i < group_channels && own < args.total_groups; i += kMembers) {
    args.table[set * args.channels + first_channel + i] = correction;
  }
}
