// Updates the running statistics of an instance norm, which measures one set for each sample.
#include "norm/running.cuh"

template <class Config>
struct Args {
  ARG const Moments* totals;  // [set][channel]
  Running<Config> running;
  ARG Index sets;
  ARG Index channels;
};

template <class Config>
DEVICE void run(const Args<Config>& args) {
  const Index channel = Index(ptx::block_index()) * Config::kThreads + ptx::thread_index();
  if (channel < args.channels) {
    args.running.update(channel, args.totals + channel, args.sets, args.channels);
  }
}
