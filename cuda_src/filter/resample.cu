// Upsamples, filters and downsamples along the columns. No inserted zero is multiplied, and no
// dropped result is computed.
//
// With kStaged a block has part of one row, and keeps its input in shared memory. A thread's
// results are whole periods apart, and so share their weights. Otherwise a thread has one result.
#include "filter/correlation.cuh"

// The extensions that repeat no element as it is.
enum Extension { kPlain, kSloped, kAntisymmetric, kAntireflect };

template <class Config>
struct Args {
  Frame<Config> frame;
  Source<Config> x;
  Weights<Config> weights;
  Sink<Config> sink;
  Divisor up;
  ARG long long down;
  ARG long long first;
  ARG Index slope_distance;  // kSloped goes on as the elements that are so far apart at an end,
  ARG Index slope_steps;     // taken for so many steps.
  ARG Index count;           // Of the threads that have results: in a block, if it is staged.
  ARG int advance;           // In the input, from one result of a thread to its next.
  ARG int staged;
  ARG int skew_shift;  // Staged elements are one further apart after each 1 << skew_shift.
};

template <class Config>
class Row {
  using Value = Number<Config::kInputParts>;

 public:
  DEVICE Row(const Args<Config>& args, Index combination)
      : args(args),
        frame(args.frame),
        stack(frame.stack(combination)),
        plane(frame.depth().part(combination)),
        row(frame.rows().part(combination)) {}

  DEVICE Place result(Index column) const {
    return frame.in_result(stack, plane, row, column);
  }

  DEVICE Value at(Index place) const {
    const Axis& axis = frame.columns();
    if (Config::kExtension == kPlain || axis.holds(place)) {
      return element(frame.source(axis, place));
    }
    const Index last = axis.size - 1;
    if constexpr (Config::kExtension == kSloped) {
      const Index end = place < 0 ? 0 : last;
      const Index inner = place < 0 ? args.slope_distance : last - args.slope_distance;
      const Real steps = Real(place < 0 ? -place : place - last) / args.slope_steps;
      return mixed(1, element(end), steps, mixed(1, element(end), -1, element(inner)));
    } else if constexpr (Config::kExtension == kAntisymmetric) {
      const Index turns = (place < 0 ? -1 - place : place - axis.size) / axis.size;
      return mixed(turns % 2 ? 1 : -1, element(frame.source(axis, place)), 0, {});
    } else {
      // The far end counts only after a turn. Before, its NaN or its size must not show.
      const Index turns = (place < 0 ? -1 - place : place - axis.size) / greater<Index>(last, 1);
      const Value near = element(place < 0 ? 0 : last);
      const Value drop = turns ? mixed(1, near, -1, element(place < 0 ? last : 0)) : Value{};
      const Value repeated = element(frame.source(axis, place));
      return mixed(1, turns % 2 ? repeated : mixed(2, near, -1, repeated), turns + turns % 2, drop);
    }
  }

  // Of a place inside. The compiler can then step through memory, with no test at each tap.
  DEVICE Value held(Index column) const {
    const Place start =
        frame.in_value(stack, frame.depth().first + plane, frame.rows().first + row, 0);
    return args.x.read({start.offset + column * frame.columns().x_stride,
                        {start.site.sample, start.site.channel, column}});
  }

 private:
  DEVICE Value element(Index column) const {
    return args.x.read(
        frame.in_value(stack, frame.depth().first + plane, frame.rows().first + row, column));
  }

  static DEVICE Value mixed(Real first_share, Value first, Real second_share, const Value& second) {
#pragma unroll
    for (int i = 0; i < Config::kInputParts; ++i) {
      first.part[i] = first_share * first.part[i] + second_share * second.part[i];
    }
    return first;
  }

  const Args<Config>& args;
  const Frame<Config>& frame;
  const Stack stack;
  const Index plane;
  const Index row;
};

// A result's first tap meets the latest element, and every up-th tap from there the one before.
struct Phase {
  Index latest;
  Index first_tap;
  Index taps;
};

template <class Config>
DEVICE Phase phase_of(const Args<Config>& args, Index result) {
  const auto [latest, first_tap] = args.up.split(args.first + result * args.down);
  const long long rest = args.frame.columns().taps - first_tap + args.up.value - 1;
  return {Index(latest), Index(first_tap), Index(args.up.split(rest).quotient)};
}

template <class Config>
using Sum = Number<greater(Config::kInputParts, Config::kWeightParts)>;

template <class Config>
DEVICE auto weight_of(const Args<Config>& args, const Phase& phase, Index i) {
  const Index tap = phase.first_tap + i * Index(args.up.value);
  return args.weights.template read<Real>(tap * args.frame.columns().tap_stride);
}

// Sums are taken in rounds of so many terms, which keeps their rounding error small.
constexpr int kRound = 256;

template <bool kInside, class Config>
DEVICE Sum<Config> sum_between(const Args<Config>& args, const Row<Config>& row, const Phase& phase,
                               Index start, Index end) {
  Sum<Config> sum = {};
#pragma unroll 1
  for (Index first = start; first < end; first += kRound) {
    constexpr int kUnrolled = kInside ? 8 : 1;
    Sum<Config> recent = {};
#pragma unroll kUnrolled
    for (Index i = first; i < lesser(first + kRound, end); ++i) {
      const auto value = kInside ? row.held(phase.latest - i) : row.at(phase.latest - i);
      multiply_add(value, weight_of(args, phase, i), recent);
    }
    multiply_add(recent, Number<1>{{1}}, sum);
  }
  return sum;
}

template <class Config>
DEVICE Sum<Config> sum_of(const Args<Config>& args, const Row<Config>& row, Index column) {
  const Axis& axis = args.frame.columns();
  const Phase phase = phase_of(args, column);
  const Index start = greater<Index>(phase.latest + 1 - axis.size, 0);
  const Index end = lesser(phase.taps, phase.latest + 1);
  if (end - start == phase.taps || (axis.fills && args.x.fills_with_zero())) {
    return sum_between<true>(args, row, phase, start, end);
  }
  return sum_between<false>(args, row, phase, 0, phase.taps);
}

template <class Config>
DEVICE void resample_staged(const Args<Config>& args) {
  constexpr int kResults = Config::kResults;
  constexpr int kBatch = 8;
  using Value = Number<Config::kInputParts>;
  using Staged = Bits<sizeof(Value)>;
  const auto place_of = [&](int index) {
    return (index + (index >> args.skew_shift)) * int(sizeof(Value));
  };
  const Index block = ptx::block_index();
  const int thread = ptx::thread_index();
  const Row<Config> row(args, block);
  const Index first_result = args.frame.columns().part(block) * kResults * args.count;
  const Index reach = args.up.split(args.frame.columns().taps - 1).quotient;
  const Index start = phase_of(args, first_result).latest - reach;

#pragma unroll 1
  for (int first = thread; first < args.staged; first += kBatch * Config::kThreads) {
    Value values[kBatch];
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      values[b] = row.at(start + lesser(first + b * Config::kThreads, args.staged - 1));
    }
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      if (first + b * Config::kThreads < args.staged) {
        shared_at<Staged>(place_of(first + b * Config::kThreads)) = bit_cast<Staged>(values[b]);
      }
    }
  }
  ptx::sync_block();
  if (thread >= args.count) {
    return;
  }

  const Phase phase = phase_of(args, first_result + thread);
  const int advance = place_of(args.advance);
  Sum<Config> sums[kResults] = {};
#pragma unroll 1
  for (int first = 0; first < phase.taps; first += kRound) {
    Sum<Config> recent[kResults] = {};
#pragma unroll 4
    for (int i = first; i < lesser<Index>(first + kRound, phase.taps); ++i) {
      const auto weight = weight_of(args, phase, i);
      const int place = place_of(phase.latest - start - i);
#pragma unroll
      for (int r = 0; r < kResults; ++r) {
        multiply_add(bit_cast<Value>(shared_at<Staged>(place + r * advance)), weight, recent[r]);
      }
    }
#pragma unroll
    for (int r = 0; r < kResults; ++r) {
      multiply_add(recent[r], Number<1>{{1}}, sums[r]);
    }
  }
#pragma unroll
  for (int r = 0; r < kResults; ++r) {
    args.sink.write(row.result(first_result + r * args.count + thread), sums[r]);
  }
}

template <class Config>
DEVICE void run(const Args<Config>& args) {
  if constexpr (Config::kStaged) {
    resample_staged(args);
  } else {
    const Index index = Index(ptx::block_index()) * Config::kThreads + ptx::thread_index();
    if (index < args.count) {
      const Row<Config> row(args, index);
      const Index column = args.frame.columns().part(index);
      args.sink.write(row.result(column), sum_of(args, row, column));
    }
  }
}
