// Reduces lines along the inner axis, or takes their softmax or norm.
//
// kSharers threads share a line, or a part of a long one. They are neighbours and load runs along
// it. If kAcrossChannels, neighbours have neighbouring lines instead, and a run holds one element
// of each of kRun lines, unless kTurns: then x lies along the lines, and the result across them.
// Softmax and norms keep their lines in registers, which must fit one batch.
#include "shapes/held_lines.cuh"
#include "steps/steps.cuh"

template <class Config>
struct Args {
  View x;
  View out;  // A reduction's inner axis counts parts.
  typename Config::Pre pre;
  typename Config::Post post;
  ARG Index units;
  ARG Index length;
  ARG Index part_length;
  Divisor parts;
  Divisor channel_runs;
  ARG Real sum_divisor;
  ARG Real eps;
};

// The threads that share a unit of work: the same part of kLines lines.
template <class Config>
struct Sharers {
  static constexpr int kCount = Config::kSharers;
  static constexpr int kUnits = Config::kThreads / kCount;
  static constexpr int kSpacing = Config::kAcrossChannels ? kUnits : 1;
  static constexpr int kLines = Config::kAcrossChannels && !Config::kTurns ? Config::kRun : 1;
  static constexpr int kWidth = Config::kRun / kLines;
  static constexpr int kBatch = kCount * kWidth * Config::kRuns;

  Site line;  // Its `inner` is the part.
  int member;

  DEVICE explicit Sharers(const Args<Config>& args) {
    const unsigned thread = ptx::thread_index();
    const int in_block = Config::kAcrossChannels ? thread % kUnits : thread / kCount;
    const Index unit = Index(ptx::block_index()) * kUnits + in_block;
    member = thread / kSpacing % kCount;
    if constexpr (Config::kAcrossChannels) {
      const auto [rest, channel_run] = args.channel_runs.split(lesser(unit, args.units - 1));
      const auto [sample, part] = args.parts.split(rest);
      line = {sample, channel_run * kLines, part, unit < args.units};
    } else {
      const auto [rest, part] = args.parts.split(lesser(unit, args.units - 1));
      const auto [sample, channel] = args.channel_runs.split(rest);
      line = {sample, channel, part, unit < args.units};
    }
  }

  DEVICE Site site(Index batch_start, int run, Index end) const {
    const Index first = batch_start + member * kWidth;
    const int ahead = run * kCount * kWidth;
    return {line.sample, line.channel, first, ahead < end - first, ahead};
  }

  // Gives each of them the totals of all. Each use in a kernel has its own `turn`.
  template <Kind kKind>
  static DEVICE void merge(Real (&totals)[kLines], int turn) {
#pragma unroll
    for (int distance = kSpacing; distance < lesser(32, kSpacing * kCount); distance *= 2) {
#pragma unroll
      for (Real& total : totals) {
        total = combined<kKind>(total, ptx::shuffle_xor(total, distance));
      }
    }
    constexpr int kApart = greater(32, kSpacing);
    constexpr int kWarps = kSpacing * kCount / kApart;
    if constexpr (kWarps > 1) {
      auto& posted = shared_at<Real[kMostTurns][kLines][Config::kThreads]>(0)[turn];
      const int thread = ptx::thread_index();
#pragma unroll
      for (int i = 0; i < kLines; ++i) {
        posted[i][thread] = totals[i];
      }
      ptx::sync_block();
      const int first = thread & ~((kWarps - 1) * kApart);
#pragma unroll
      for (int i = 0; i < kLines; ++i) {
        totals[i] = posted[i][first];
#pragma unroll
        for (int warp = 1; warp < kWarps; ++warp) {
          totals[i] = combined<kKind>(totals[i], posted[i][first + warp * kApart]);
        }
      }
    }
  }
};

// What a thread loads at a time. Beyond the end of the part it holds neutral values.
template <class Config>
struct Batch {
  static constexpr int kLines = Sharers<Config>::kLines;

  Real values[Config::kRuns][Config::kRun];

  DEVICE Batch(const Args<Config>& args, const Sharers<Config>& sharers, Index start, Index end) {
#pragma unroll
    for (int run = 0; run < Config::kRuns; ++run) {
      Config::Input::load(args.x, sharers.site(start, run, end), values[run]);
    }
#pragma unroll
    for (int run = 0; run < Config::kRuns; ++run) {
      const Site site = sharers.site(start, run, end);
      args.pre.apply(site, values[run]);
#pragma unroll
      for (Real& value : values[run]) {
        value = site.wanted ? value : neutral<Config::kKind>();
      }
    }
  }

  // It starts with the last run, which makes the assembler issue all loads before it waits for any.
  template <Kind kKind>
  DEVICE Real total(int line) const {
    constexpr int kLast = Config::kRuns * Config::kRun - kLines;
    Real result = values[Config::kRuns - 1][kLast % Config::kRun + line];
#pragma unroll
    for (int i = kLast - kLines; i >= 0; i -= kLines) {
      result = combined<kKind>(result, values[i / Config::kRun][i % Config::kRun + line]);
    }
    return result;
  }

  DEVICE void exponentiate(const Real (&shifts)[kLines]) {
#pragma unroll
    for (int i = 0; i < Config::kRuns * Config::kRun; ++i) {
      Real& value = values[i / Config::kRun][i % Config::kRun];
      value = quick_exponential(value - shifts[i % kLines]);
    }
  }
};

// The sums of exp(x - shift). A shift is the largest x so far, but finite: inf - inf would be NaN.
template <class Config>
struct Exponentials {
  static constexpr int kLines = Sharers<Config>::kLines;

  Real shifts[kLines];
  Real sums[kLines] = {};

  DEVICE Exponentials() {
#pragma unroll
    for (Real& shift : shifts) {
      shift = -kLargestReal;
    }
  }

  DEVICE void add(Batch<Config> batch) {
#pragma unroll
    for (int i = 0; i < kLines; ++i) {
      move(i, fmin(fmax(shifts[i], batch.template total<kMax>(i)), kLargestReal));
    }
    batch.exponentiate(shifts);
#pragma unroll
    for (int i = 0; i < kLines; ++i) {
      sums[i] += batch.template total<kSum>(i);
    }
  }

  DEVICE void finish(const Args<Config>&, Real (&results)[kLines]) {
#pragma unroll
    for (int i = 0; i < kLines; ++i) {
      results[i] = shifts[i];
    }
    Sharers<Config>::template merge<kMax>(results, 0);
#pragma unroll
    for (int i = 0; i < kLines; ++i) {
      move(i, results[i]);
    }
    Sharers<Config>::template merge<kSum>(sums, 1);
#pragma unroll
    for (int i = 0; i < kLines; ++i) {
      results[i] += log(sums[i]);
    }
  }

 private:
  DEVICE void move(int line, Real shift) {
    sums[line] *= quick_exponential(shifts[line] - shift);
    shifts[line] = shift;
  }
};

template <class Config>
struct Totals {
  static constexpr int kLines = Sharers<Config>::kLines;

  Real totals[kLines];

  DEVICE Totals() {
#pragma unroll
    for (Real& total : totals) {
      total = neutral<Config::kKind>();
    }
  }

  DEVICE void add(const Batch<Config>& batch) {
#pragma unroll
    for (int i = 0; i < kLines; ++i) {
      totals[i] = combined<Config::kKind>(totals[i], batch.template total<Config::kKind>(i));
    }
  }

  DEVICE void finish(const Args<Config>& args, Real (&results)[kLines]) {
    Sharers<Config>::template merge<Config::kKind>(totals, 0);
#pragma unroll
    for (int i = 0; i < kLines; ++i) {
      results[i] = Config::kKind == kSum ? totals[i] / args.sum_divisor : totals[i];
    }
  }
};

template <class Accumulator, class Config>
DEVICE void reduce(const Args<Config>& args, const Sharers<Config>& sharers) {
  using Output = typename Config::Output;
  const Index first = sharers.line.inner * args.part_length;
  const Index end = first + lesser(args.part_length, args.length - first);
  Accumulator accumulator;
#pragma unroll 1
  for (Index start = first; start < end; start += sharers.kBatch) {
    accumulator.add(Batch<Config>(args, sharers, start, end));
  }
  Real results[Sharers<Config>::kLines];
  accumulator.finish(args, results);
  if (sharers.member == 0 && sharers.line.wanted) {
    args.post.apply(sharers.line, results);
    Output::store_if(true, args.out, Output::address(args.out, sharers.line), results);
  }
}

template <class Config>
DEVICE void rescale(const Args<Config>& args, const Sharers<Config>& sharers) {
  using Output = typename Config::Output;
  constexpr int kLines = Sharers<Config>::kLines;
  constexpr int kRows = Config::kRuns * Sharers<Config>::kWidth;
  Batch<Config> batch(args, sharers, 0, args.length);
  bool exists[kRows];
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    exists[row] = sharers.site(0, row / Sharers<Config>::kWidth, args.length).wanted;
  }
  auto& values = reinterpret_cast<Real(&)[kRows][kLines]>(batch.values);
  HeldLines<kRows, kLines, Sharers<Config>>(values, exists, sharers)
      .template rescale<Config::kKind>(args.length, args.eps);
#pragma unroll
  for (int run = 0; run < Config::kRuns; ++run) {
    Site site = sharers.site(0, run, args.length);
    site.wanted &= sharers.line.wanted;
    args.post.apply(site, batch.values[run]);
    Output::store_if(site.wanted, args.out, Output::address(args.out, site), batch.values[run]);
  }
}

template <class Config>
DEVICE void run(const Args<Config>& args) {
  const Sharers<Config> sharers(args);
  if constexpr (Config::kKind >= kSoftmax) {
    rescale(args, sharers);
  } else if constexpr (Config::kKind == kLogsumexp) {
    reduce<Exponentials<Config>>(args, sharers);
  } else {
    reduce<Totals<Config>>(args, sharers);
  }
}
