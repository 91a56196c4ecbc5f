// Merges the partial moments of each group of channels, in a fixed order, into the table of
// coefficients that a `normalize` step reads. With kUpdates, it moves a batch norm's running
// statistics too.
#include "norm/block_moments.cuh"
#include "norm/running.cuh"
#include "steps/steps.cuh"

template <class Config>
struct Args {
  ARG const Moments* partials;  // [set][part][channel]
  ARG Coefficients* table;      // [set][channel]
  ARG Moments* totals;          // [set][group], or null
  View weight;
  View bias;
  Running<Config> running;
  ARG Real eps;
  ARG Index total_groups;
  ARG Index channels;
  ARG long long parts;
  ARG long long all_parts;  // Of all sets. The last may have fewer than the others.
  Divisor groups;
  Divisor group_channels;
};

template <class Config>
DEVICE void run(const Args<Config>& args) {
  constexpr int kTeam = Config::kGroupThreads;  // Part of a warp, or the whole block.
  const int member = ptx::thread_index() % kTeam;
  const Index own =
      Index(ptx::block_index()) * (Config::kThreads / kTeam) + ptx::thread_index() / kTeam;
  const auto [set, group] = args.groups.split(lesser(own, args.total_groups - 1));
  const Index group_channels = args.group_channels.value;
  const Index first_channel = group * group_channels;

  const Moments* partials = args.partials + set * args.parts * args.channels + first_channel;
  const long long parts = lesser(args.parts, args.all_parts - set * args.parts);
  Moments total = {};
#pragma unroll 4
  for (long long i = member; i < parts * group_channels; i += kTeam) {
    const auto [part, channel] = args.group_channels.split(i);
    total = merge(total, partials[part * args.channels + channel]);
  }
  total = merge_lanes<lesser(kTeam, 32)>(total);
  if constexpr (kTeam > 32) {
    total = merge_warps<kTeam / 32>(total, 0);
  }

  if (own >= args.total_groups) {
    return;
  }
  if (args.totals != nullptr && member == 0) {
    args.totals[own] = total;
  }
  if (Config::kUpdates && member == 0) {
    args.running.update(own, &total, 1, 0);
  }
  for (Index i = member; i < group_channels; i += kTeam) {
    const Site site = {0, first_channel + i, 0};
    const Real weight = Config::Weight::load_one(args.weight, site);
    const Real bias = Config::Bias::load_one(args.bias, site);
    args.table[set * args.channels + site.channel] = coefficients_of(total, args.eps, weight, bias);
  }
}
