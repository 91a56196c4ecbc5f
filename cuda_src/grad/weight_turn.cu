// Turns a factor's channels from first to last for weight_copied.cu, and applies `pre`.
//
// A thread transposes 8 channels of 8 positions in its registers. A warp takes 64 channels of 32
// positions, and so both reads and writes whole sectors.
#include "steps/steps.cuh"

template <class Config>
struct Args {
  View x;
  View out;
  typename Config::Steps steps;
  Divisor position_tiles;
  Divisor channel_tiles;
  ARG Index positions;
  ARG Index channels;
};

template <class Config>
DEVICE void run(const Args<Config>& args) {
  using Output = typename Config::Output;
  constexpr int kRun = Config::kRun;
  const auto [rest, channel_tile] = args.channel_tiles.split(ptx::block_index());
  const auto [sample, position_tile] = args.position_tiles.split(rest);
  const int lane = ptx::lane_index();
  const Index channel = Index(channel_tile) * 64 + lane / 4 * 8;
  const Index first =
      Index(position_tile) * Config::kThreads + (ptx::thread_index() - lane) + lane % 4 * kRun;
  if (channel >= args.channels) {
    return;
  }

  Real values[8 / kRun][8][kRun];
#pragma unroll
  for (int i = 0; i < 64 / kRun; ++i) {
    const Index inner = first + i / 8 * 4 * kRun;
    const Site site = {sample, channel + i % 8, inner, inner < args.positions};
    Config::Input::load(args.x, site, values[i / 8][i % 8]);
  }
#pragma unroll
  for (int p = 0; p < 8; ++p) {
    const Index inner = first + p / kRun * 4 * kRun + p % kRun;
    const Site site = {sample, channel, inner, inner < args.positions};
    Real turned[8];
#pragma unroll
    for (int c = 0; c < 8; ++c) {
      turned[c] = values[p / kRun][c][p % kRun];
    }
    args.steps.apply(site, turned);
    Output::store_if(site.wanted, args.out, Output::address(args.out, site), turned);
  }
}
