// Applies a chain of steps to every element: the second pass of a two-pass norm.
#include "steps/steps.cuh"

template <class Config>
struct Args {
  View x;
  View out;
  typename Config::Steps steps;
  ARG Index pieces;
  ARG Index inner_size;
  Divisor line_pieces;  // Along the fastest axis: channels if kAcrossChannels, else inner.
  Divisor middle;       // Along the other of those two axes.
  // Successive blocks go to different sections of the array. With a section for each row, all rows
  // use a piece of a large weight while it is in L2.
  Divisor sections;
  ARG int section_blocks;
  ARG int rounds;  // Across channels, a thread takes kRuns runs so many times.
};

// A piece is one run; or, when lines are long, all the runs of a block; or, across channels, all
// the runs of a thread. Those then share their index arithmetic and per-channel operands.
template <class Config>
DEVICE Site site_of_run(const Args<Config>& args, Index block, int r) {
  constexpr int kRound = Config::kThreads * Config::kRun;
  const int thread = ptx::thread_index();
  const Index piece = Config::kLongLines ? block
                      : Config::kAcrossChannels
                          ? block * Config::kThreads + thread
                          : (block * Config::kRuns + r) * Config::kThreads + thread;
  const auto [line, in_line] = args.line_pieces.split(lesser(piece, args.pieces - 1));
  const auto [sample, middle] = args.middle.split(line);
  const bool exists = piece < args.pieces;
  if constexpr (Config::kLongLines) {
    // A warp stores whole sectors wherever the line starts: shared with another, they cost double.
    const auto* start = Config::Output::address(args.out, {sample, middle, 0});
    const int skew = bit_cast<unsigned long long>(start) / (Config::kRun * sizeof(*start)) % 32;
    const Index inner = in_line * (Config::kRuns * kRound) + (thread - skew) * Config::kRun;
    const Index own = inner + r * kRound;
    return {sample, middle, inner, exists && own >= 0 && own < args.inner_size, r * kRound};
  } else if constexpr (Config::kAcrossChannels) {
    const Index inner = middle + r * Index(args.middle.value);
    return {sample, in_line * Config::kRun, inner, exists && inner < args.inner_size};
  } else {
    return {sample, middle, in_line * Config::kRun, exists};
  }
}

template <class Config>
using Operands = typename Config::Steps::template Fetched<Config::kRun>;

template <class Config>
DEVICE void apply_round(const Args<Config>& args, Index block, int round, Operands<Config>& held) {
  using Output = typename Config::Output;
  Site sites[Config::kRuns];
  Real values[Config::kRuns][Config::kRun];
#pragma unroll
  for (int r = 0; r < Config::kRuns; ++r) {
    sites[r] = site_of_run(args, block, round * Config::kRuns + r);
    Config::Input::load(args.x, sites[r], values[r]);
  }
#pragma unroll
  for (int r = 0; r < Config::kRuns; ++r) {
    sites[r].again = Config::kAcrossChannels;
    args.steps.fetch(sites[r], held);
    args.steps.finish(held, values[r]);
  }
#pragma unroll
  for (int r = 0; r < Config::kRuns; ++r) {
    Output::store_if(sites[r].wanted, args.out, Output::address(args.out, sites[r]), values[r]);
  }
}

// Blocks go from the end to the start. The kernel before went the other way, and has left its last
// values in L2; and so will this one for the next.
template <class Config>
DEVICE void run(const Args<Config>& args) {
  const int from_end = ptx::block_count() - 1 - ptx::block_index();
  const auto [in_section, section] = args.sections.split(from_end);
  const Index block = Index(section) * args.section_blocks + in_section;
  Operands<Config> held;
  if constexpr (Config::kAcrossChannels) {
    args.steps.fetch(site_of_run(args, block, 0), held);
  }
  int round = 0;
#pragma unroll 1
  do {
    apply_round(args, block, round, held);
  } while (Config::kAcrossChannels && ++round < args.rounds);
}
