// Applies a chain of steps to every element: the second pass of a two-pass norm.
#include "common/steps.cuh"

template <class Config>
struct Args {
  View x;
  View out;
  typename Config::Steps steps;
  ARG Index runs;
  Divisor fast_runs;  // Runs along the fastest axis: channels if kAcrossChannels, else inner.
  Divisor middle;     // The size of the other of those two axes.
  // Successive blocks go to different sections of the array. With a section for each row, all rows
  // use a piece of a large weight while it is in L2.
  Divisor sections;
  ARG int section_blocks;
};

template <class Config>
DEVICE Site site_of_run(const Args<Config>& args, Index index) {
  const auto [rest, fast_run] = args.fast_runs.split(index);
  const auto [sample, middle] = args.middle.split(rest);
  const Index fast = fast_run * Config::kRun;
  return Config::kAcrossChannels ? Site{sample, fast, middle} : Site{sample, middle, fast};
}

template <class Config>
DEVICE void run(const Args<Config>& args) {
  const auto [block, section] = args.sections.split(ptx::block_index());
  const Index first =
      (Index(section) * args.section_blocks + block) * (Config::kThreads * Config::kRuns) +
      ptx::thread_index();
  Site sites[Config::kRuns];
  Real values[Config::kRuns][Config::kRun];
#pragma unroll
  for (int r = 0; r < Config::kRuns; ++r) {
    sites[r] = site_of_run(args, lesser(first + r * Config::kThreads, args.runs - 1));
    Config::Input::load(args.x, sites[r], values[r]);
  }
#pragma unroll
  for (int r = 0; r < Config::kRuns; ++r) {
    args.steps.apply(sites[r], values[r]);
  }
#pragma unroll
  for (int r = 0; r < Config::kRuns; ++r) {
    using Output = typename Config::Output;
    const bool exists = first + r * Config::kThreads < args.runs;
    Output::store_if(exists, args.out, Output::address(args.out, sites[r]), values[r]);
  }
}
