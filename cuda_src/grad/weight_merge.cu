// Adds up the parts of a weight's gradient in a fixed order, and stores it in the weight's own type
// and layout. Several threads of a block may share a run of channels, and take its parts in turn.
#include "common/element.cuh"
#include "common/index.cuh"
#include "ptx/memory.cuh"

struct MergedAxis {
  Divisor size;
  ARG long long source_stride;
  ARG long long target_stride;
};

template <class Config>
struct Args {
  ARG const Real* partials;
  ARG typename Config::Output* target;
  ARG Index runs;
  ARG int parts;
  ARG long long part_stride;
  ARG long long channel_stride;  // In the target.
  Divisor block_runs;
  ARG int sharers;                 // A power of two.
  MergedAxis axes[Config::kRank];  // The fastest first.
};

template <int kRun>
DEVICE void add(Pack<Real, kRun>& sums, const Bits<kRun * sizeof(Real)>& bits) {
  const auto terms = bit_cast<Pack<Real, kRun>>(bits);
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    sums.element[i] += terms.element[i];
  }
}

template <class Config>
DEVICE auto sum_of_parts(const Args<Config>& args, const Real* source, int first, int end) {
  using Run = Bits<Config::kRun * sizeof(Real)>;
  constexpr int kBatch = 8;
  Pack<Real, Config::kRun> sums = {};
  for (int part = first; part < end; part += kBatch * args.sharers) {
    Run terms[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int own = part + i * args.sharers;
      terms[i] = ptx::load_stream<sizeof(Run)>(source + own * args.part_stride, own < end);
    }
    Pack<Real, Config::kRun> recent = {};
#pragma unroll
    for (const Run& term : terms) {
      add(recent, term);
    }
    add(sums, bit_cast<Run>(recent));
  }
  return sums;
}

template <class Config>
DEVICE void run(const Args<Config>& args) {
  using Output = typename Config::Output;
  using Run = Bits<Config::kRun * sizeof(Real)>;
  const int thread = ptx::thread_index();
  const int block_runs = args.block_runs.value;
  const auto [sharer, in_block] = args.block_runs.split(thread);
  Index rest = Index(ptx::block_index()) * block_runs + in_block;
  const bool exists = rest < args.runs;
  const Real* source = args.partials;
  Output* target = args.target;
#pragma unroll
  for (const MergedAxis& axis : args.axes) {
    const auto [outer, index] = axis.size.split(rest);
    source += index * axis.source_stride;
    target += index * axis.target_stride;
    rest = outer;
  }

  auto sums = sum_of_parts(args, source, sharer, exists ? args.parts : 0);
  for (int half = args.sharers / 2; half > 0; half /= 2) {
    if (sharer >= half && sharer < 2 * half) {
      shared_at<Run>(thread * sizeof(Run)) = bit_cast<Run>(sums);
    }
    ptx::sync_block();
    if (sharer < half) {
      add(sums, shared_at<Run>((thread + half * block_runs) * sizeof(Run)));
    }
  }
  if (!exists || sharer > 0) {
    return;
  }
  Pack<Output, Config::kRun> results;
#pragma unroll
  for (int i = 0; i < Config::kRun; ++i) {
    results.element[i] = from_real<Output>(sums.element[i]);
    if constexpr (!Config::kPacked) {
      target[i * args.channel_stride] = results.element[i];
    }
  }
  if constexpr (Config::kPacked) {
    ptx::store_if(true, target, bit_cast<Bits<sizeof(results)>>(results));
  }
}
