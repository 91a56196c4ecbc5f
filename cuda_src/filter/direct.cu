// A correlation of any rank and size, with a thread for each result.
#include "filter/correlation.cuh"

template <class Config>
struct Args {
  Correlation<Config> correlation;
  Sink<Config> sink;
  ARG Index count;
};

template <class Config>
DEVICE void run(const Args<Config>& args) {
  constexpr int kRank = Config::kRank;
  const Index index = Index(ptx::block_index()) * Config::kThreads + ptx::thread_index();
  if (index >= args.count) {
    return;
  }
  const auto& frame = args.correlation.frame;
  Index result[kRank];
#pragma unroll
  for (int i = 0; i < kRank; ++i) {
    result[i] = frame.axes[i].part(index);
  }
  const Place place =
      frame.in_result(frame.stack(index), result[kRank - 3], result[kRank - 2], result[kRank - 1]);
  if constexpr (Config::kIntegral) {
    using Output = typename Config::Output;
    args.sink.store(place, Conversion<Output>::of_integer(args.correlation.integer_sum(result)));
  } else {
    args.sink.write(place, args.correlation.sum(result));
  }
}
