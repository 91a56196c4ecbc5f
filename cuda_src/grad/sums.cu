// Over each part of each channel, the sum of a tape's gradient, and of its product with a value.
// These are the gradients of what was added and multiplied there, and what a norm's gradient needs.
#include "common/tape.cuh"
#include "norm/lines.cuh"

template <class Config>
struct Args {
  View x;
  StepArgs tape[Config::Steps::kArguments];
  ARG typename Config::Sum* sums;
  ARG typename Config::Product* products;
  Lines<Config> lines;
};

template <class Config>
DEVICE void run(const Args<Config>& args) {
  using Tape = typename Config::Steps;
  constexpr int kRun = Config::kRun;
  constexpr int kChannels = Config::kAcrossChannels ? kRun : 1;
  constexpr int kSpan = kRun / kChannels;  // Positions of the line in one run.
  constexpr int kRound = Config::kLanes * kSpan;
  const Lines<Config>& lines = args.lines;

  Part part = lines.own_part();
  const bool spare = part.set >= lines.sets;
  part.set = lesser(part.set, lines.sets - 1);
  const int lane = ptx::thread_index() % Config::kLanes;
  const Index start = part.index * lines.part_length + lane * kSpan;

  Real sums[kChannels] = {};
  Real products[kChannels] = {};
  for (Index done = 0; done < lines.part_length; done += Config::kRuns * kRound) {
    Real runs[Config::kRuns][kRun];
    Real operands[Config::kRuns][Tape::kOperands][kRun];
    bool valid[Config::kRuns];
#pragma unroll
    for (int r = 0; r < Config::kRuns; ++r) {
      const Site site = lines.site(part, start + done + r * kRound);
      Config::Input::load(args.x, site, runs[r]);
      Tape::fetch(args.tape[0], site, operands[r]);
      valid[r] = site.wanted;
    }
    Real recent_sums[kChannels] = {};
    Real recent_products[kChannels] = {};
#pragma unroll
    for (int r = 0; r < Config::kRuns; ++r) {
      Real values[kRun];
      Tape::template read<Config::kGradientPoint, Config::kValuePoint>(args.tape[0], operands[r],
                                                                       runs[r], values);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        recent_sums[i / kSpan] += valid[r] ? runs[r][i] : 0;
        recent_products[i / kSpan] += valid[r] ? runs[r][i] * values[i] : 0;
      }
    }
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      sums[c] += recent_sums[c];
      products[c] += recent_products[c];
    }
  }

#pragma unroll
  for (int c = 0; c < kChannels; ++c) {
    sum_pair<Config::kLanes>(sums[c], products[c]);
    if (Config::kStoresSums && !spare && lane == 0) {
      args.sums[lines.place(part) + c] = from_real<typename Config::Sum>(sums[c]);
    }
    if (Config::kStoresProducts && !spare && lane == 0) {
      args.products[lines.place(part) + c] = from_real<typename Config::Product>(products[c]);
    }
  }
}
