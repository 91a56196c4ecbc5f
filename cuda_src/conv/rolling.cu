// Convolution on the plain arithmetic units, for groups of few channels that lie last in memory.
//
// A thread keeps the weights of kChannels channels in registers, and walks down a strip of kColumns
// columns. It reads each row of x once, straight from memory, and adds it to the rolling sums of
// all the rows of the result that it reaches. Neighbouring lanes take neighbouring channels.
#include "conv/strips.cuh"

template <class Config>
struct Args {
  Geometry geometry;
  Phases phases;
  Source x;
  Filter filter;
  typename Config::Pre pre;
  Sink<Config> sink;
  Striping striping;
  typename Config::Shrink shrink;
};

template <class Config>
struct Window {
  static constexpr int kTerms =
      Config::kGroupInputs * Config::kDepthTaps * Config::kRowTaps * Config::kColumnTaps;
  // The channels of x that a thread reads: those of whole groups, or of the one that it shares.
  static constexpr int kInputs =
      greater(Config::kChannels / Config::kGroupOutputs, 1) * Config::kGroupInputs;
  static constexpr int kSpan = (Config::kColumns - 1) * Config::kColumnStride + Config::kColumnTaps;
  // A step reads kRowStride rows. A result takes kSteps steps, and skips the first kLead rows.
  static constexpr int kSteps = (Config::kRowTaps + Config::kRowStride - 1) / Config::kRowStride;
  static constexpr int kLead = kSteps * Config::kRowStride - Config::kRowTaps;
  static constexpr int kLines = Config::kDepthTaps * Config::kRowStride;

  using Raw = Bits<kInputs * sizeof(typename Config::Input)>[kLines][kSpan];
  using Inputs = Real[kLines][kSpan][kInputs];
  using Weights = Real[kTerms][Config::kChannels];  // Terms are [input][plane][row][column].
  using Sums = Real[Config::kChannels][Config::kColumns];
};

// A thread's weights lie far from its neighbour's. So the block reads them along memory, and hands
// them over in shared memory, as [term][channel].
template <class Config>
DEVICE void load_weights(const Args<Config>& args, const Strip<Config>& strip,
                         typename Window<Config>::Weights& weights) {
  using Weight = typename Config::Weight;
  using Run = Bits<Config::kChannels * sizeof(Real)>;
  constexpr int kTerms = Window<Config>::kTerms;
  constexpr int kPitch = (kMostLanes + 1) * Config::kChannels;
  constexpr int kAtOnce = Config::kThreads / kTerms;
  constexpr int kRounds = (kMostLanes * Config::kChannels + kAtOnce - 1) / kAtOnce;
  const Filter& filter = args.filter;
  const int term = ptx::thread_index() % kTerms;
  const int first = ptx::thread_index() / kTerms;
  const int line = term / Config::kColumnTaps;
  const int sheet = line / Config::kRowTaps;
  const Point tap = {sheet % Config::kDepthTaps, line % Config::kRowTaps,
                     term % Config::kColumnTaps};
  const Weight* source =
      static_cast<const Weight*>(filter.data) + (sheet / Config::kDepthTaps * filter.in_stride +
                                                 tap_offset<Config>(filter, tap, strip.phase));
  const int end = first < kAtOnce ? strip.block_channels : 0;

  Bits<sizeof(Weight)> raw[kRounds];
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int in_block = first + round * kAtOnce;
    const Index channel = strip.block_channel + in_block;
    const Index offset = channel / Config::kGroupOutputs * filter.group_stride +
                         channel % Config::kGroupOutputs * filter.out_stride;
    raw[round] = ptx::load_stream<sizeof(Weight)>(source + offset, in_block < end);
  }
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int in_block = first + round * kAtOnce;
    if (in_block < end) {
      shared_at<Real>((term * kPitch + in_block) * sizeof(Real)) =
          to_real(bit_cast<Weight>(raw[round]));
    }
  }
  ptx::sync_block();
  const int own = strip.channel - strip.block_channel;
#pragma unroll
  for (int t = 0; t < kTerms; ++t) {
    unpack<Real>(Run(shared_at<Run>((t * kPitch + own) * sizeof(Real))), weights[t]);
  }
}

// The rows of x for one step, which are on their way while the step before is computed.
template <class Config>
class Reader {
  using Input = typename Config::Input;
  using Shape = Window<Config>;

 public:
  DEVICE Reader(const Args<Config>& args, const Strip<Config>& strip)
      : args(args),
        strip(strip),
        x(static_cast<const Input*>(args.x.data)),
        channel(strip.channel / Config::kGroupOutputs * Config::kGroupInputs) {
    const Axis& width = args.geometry.width;
#pragma unroll
    for (int column = 0; column < lesser(Shape::kSpan, 32); ++column) {
      Index index = reach(width, strip.output(0, 0).x, column) + strip.phase.skip.x;
      inner_columns |= unsigned(fold<kZeros>(index, width.input_size)) << column;
    }
  }

  DEVICE void request(int step) {
#pragma unroll
    for (int line = 0; line < Shape::kLines; ++line) {
#pragma unroll
      for (int column = 0; column < Shape::kSpan; ++column) {
        const InputPlace place = locate(step, line, column);
        raw[line][column] =
            ptx::load_stream<sizeof(raw[line][column])>(x + place.offset, place.inside);
      }
    }
  }

  // Applies `pre`, and after it the padding. Requests the next step's rows.
  DEVICE void take(int step, typename Shape::Inputs& inputs) {
#pragma unroll
    for (int line = 0; line < Shape::kLines; ++line) {
#pragma unroll
      for (int column = 0; column < Shape::kSpan; ++column) {
        const InputPlace place = locate(step, line, column);
        Real(&run)[Shape::kInputs] = inputs[line][column];
        unpack_factors<Input>(raw[line][column], run);
        args.pre.apply({strip.sample, channel, place.inner, place.inside}, run);
#pragma unroll
        for (Real& value : run) {
          value = Config::Pre::kEmpty || place.inside ? value : 0;
        }
      }
    }
    request(step + 1);
  }

 private:
  // Its offset is from the start of x.
  DEVICE InputPlace locate(int step, int line, int column) const {
    const Geometry& geometry = args.geometry;
    const int row = step * Config::kRowStride + line % Config::kRowStride - Shape::kLead;
    const bool needed = strip.exists && row >= 0 && step < strip.rows + Shape::kSteps - 1;
    const Index start = strip.sample * args.x.sample_stride + channel;
    // Rows and columns past the filter's are those of the strip's later results.
    const Point first = strip.output(Config::kRank == 1 ? step : 0, 0);
    const Point point =
        reach(geometry, first, {line / Config::kRowStride, row, column}, strip.phase);
    const InputPlace place = locate_input<Config>(geometry, point);
    if constexpr (Config::kPadding != kZeros) {
      return {needed, start + place.offset, place.inner};
    }
    // Among zeros a line's columns are evenly spaced, which saves most of their arithmetic.
    const Axis& width = geometry.width;
    const InputPlace row_start = locate_input<Config>(geometry, {point.z, point.y, 0});
    const Index first_column = reach(width, first.x, 0) + strip.phase.skip.x;
    const Index leftmost = start + row_start.offset + first_column * width.input_stride;
    const unsigned columns = needed && row_start.inside ? inner_columns : 0;
    const bool remembered = Config::kRank > 1 && column < 32;
    return {remembered ? bool(columns >> column & 1) : needed && place.inside,
            leftmost + column * (width.dilation * width.input_stride), place.inner};
  }

  const Args<Config>& args;
  const Strip<Config>& strip;
  const Input* x;
  Index channel;
  unsigned inner_columns = 0;  // A bit for each that is not padding.
  typename Shape::Raw raw;
};

// Adds a step's rows to the sums of a result that has had `age` steps before.
template <class Config>
DEVICE void add_rows(const typename Window<Config>::Inputs& inputs,
                     const typename Window<Config>::Weights& weights, Point taps, int age,
                     typename Window<Config>::Sums& sums) {
#pragma unroll
  for (int term = 0; term < Window<Config>::kTerms; ++term) {
    const int sheet = term / Config::kColumnTaps / Config::kRowTaps;
    const int row = term / Config::kColumnTaps % Config::kRowTaps + Window<Config>::kLead;
    const int line = sheet % Config::kDepthTaps * Config::kRowStride + row % Config::kRowStride;
    const bool exists = has_tap<Config>(sheet % Config::kDepthTaps, Config::kDepthTaps, taps.z) &&
                        has_tap<Config>(row - Window<Config>::kLead, Config::kRowTaps, taps.y) &&
                        has_tap<Config>(term % Config::kColumnTaps, Config::kColumnTaps, taps.x);
    if (row / Config::kRowStride != age || !exists) {
      continue;
    }
#pragma unroll
    for (int c = 0; c < Config::kChannels; ++c) {
      const int in = c / Config::kGroupOutputs * Config::kGroupInputs + sheet / Config::kDepthTaps;
#pragma unroll
      for (int p = 0; p < Config::kColumns; ++p) {
        const int column = p * Config::kColumnStride + term % Config::kColumnTaps;
        sums[c][p] += inputs[line][column][in] * weights[term][c];
      }
    }
  }
}

// Each row of sums moves up one age, which its first product does at no cost. Rows outside the
// strip are skipped. Only a step that kFinishes a row has one of the last age.
template <bool kFinishes, class Config>
DEVICE void roll(Reader<Config>& reader, const typename Window<Config>::Weights& weights, int step,
                 const Strip<Config>& strip,
                 typename Window<Config>::Sums (&sums)[Window<Config>::kSteps]) {
  constexpr int kLast = Window<Config>::kSteps - 1;
  typename Window<Config>::Inputs inputs;
  reader.take(step, inputs);
#pragma unroll
  for (int age = kFinishes ? kLast : kLast - 1; age >= 0; --age) {
    if (age == kLast || ((kFinishes || age <= step) && step - age < strip.rows)) {
#pragma unroll
      for (int c = 0; c < Config::kChannels; ++c) {
#pragma unroll
        for (int p = 0; p < Config::kColumns; ++p) {
          sums[age][c][p] = age > 0 ? sums[age - 1][c][p] : 0;
        }
      }
      add_rows<Config>(inputs, weights, strip.phase.taps, age, sums[age]);
    }
  }
}

template <int kChannels, int kColumns>
DEVICE void measure(const Real (&stored)[kChannels][kColumns], const bool (&valid)[kColumns],
                    Moments (&moments)[kChannels]) {
#pragma unroll
  for (int c = 0; c < kChannels; ++c) {
    const auto& values = reinterpret_cast<const Real(&)[1][kColumns]>(stored[c]);
    moments[c] = merge(moments[c], LaneGroup<1>::moments(values, valid));
  }
}

// Of the windows of a pool that lie side by side in a strip, or of the whole strip.
template <class Config>
class StripTotals {
  using Pool = typename Config::ShrinkSettings;
  static constexpr int kColumns = Pool::kScope == kWindows ? Pool::kColumns : Config::kColumns;
  static constexpr int kCount = Config::kColumns / kColumns;

 public:
  DEVICE StripTotals(const Args<Config>& args, const Strip<Config>& strip)
      : args(args), strip(strip) {}

  DEVICE void add(int row, const typename Window<Config>::Sums& stored,
                  const bool (&valid)[Config::kColumns]) {
    const int in_window = Pool::kScope == kWindows ? row % Pool::kRows : row;
#pragma unroll
    for (int i = 0; i < kCount * Config::kChannels; ++i) {
      const int first = i / Config::kChannels * kColumns;
      const Real of_row = total_of<Pool::kKind, kColumns>(
          [&](int p) { return stored[i % Config::kChannels][first + p]; },
          [&](int p) { return !Pool::kRagged || valid[first + p]; });
      Real& total = totals[i / Config::kChannels][i % Config::kChannels];
      total = in_window == 0 ? of_row : combined<Pool::kKind>(total, of_row);
    }
    if (Pool::kScope == kWindows && (in_window == Pool::kRows - 1 || row == strip.rows - 1)) {
      store_windows(row);
    }
  }

  DEVICE void leave_part() const {
#pragma unroll
    for (int c = 0; c < Config::kChannels; ++c) {
      args.sink.partials.total(strip.sample, strip.part, strip.channel + c) = totals[0][c];
    }
  }

 private:
  DEVICE void store_windows(int row) const {
    const Point first = strip.output(row, 0);
#pragma unroll
    for (int w = 0; w < kCount; ++w) {
      const Point window = {first.z, first.y / Pool::kRows, first.x / kColumns + w};
      const Site site = args.shrink.site_of(strip.sample, strip.channel, window, strip.phase);
      args.shrink.store(args.sink.out, totals[w], site, strip.channel + Config::kChannels);
    }
  }

  const Args<Config>& args;
  const Strip<Config>& strip;
  Real totals[kCount][Config::kChannels] = {};
};

template <class Config>
DEVICE void run(const Args<Config>& args) {
  constexpr int kLast = Window<Config>::kSteps - 1;
  const Strip<Config> strip(args.striping, args.geometry, args.phases);
  Reader<Config> reader(args, strip);
  reader.request(0);
  typename Window<Config>::Weights weights;
  load_weights(args, strip, weights);
  if (!strip.exists) {
    return;
  }

  typename Window<Config>::Sums sums[kLast + 1] = {};
#pragma unroll 1
  for (int step = 0; step < kLast; ++step) {
    roll<false>(reader, weights, step, strip, sums);
  }
  Moments moments[Config::kChannels] = {};
  TermSums<Config::kChannels> terms;
  StripTotals<Config> totals(args, strip);
#pragma unroll 1
  for (int row = 0; row < strip.rows; ++row) {
    const Places<Config::kColumns> places = strip.places(row);
    const PatchStore<Config, Config::kChannels, Config::kColumns> results(
        args.sink, places, strip.channel, strip.channel + Config::kChannels);
    roll<true>(reader, weights, row + kLast, strip, sums);
    results.template store<kKeepsResult<Config>>(sums[kLast], &terms);
    if constexpr (kScopeOf<Config> != kNothing) {
      totals.add(row, sums[kLast], places.valid);
    }
    if constexpr (Config::kMeasures) {
      measure(sums[kLast], places.valid, moments);
    }
  }
  if constexpr (kScopeOf<Config> == kAllPositions) {
    totals.leave_part();
  }
  if constexpr (Config::kSums) {
    terms.template leave<1>(args.sink.partials, strip.sample, strip.part, strip.channel,
                            strip.channel + Config::kChannels);
  }
  if constexpr (Config::kMeasures) {
#pragma unroll
    for (int c = 0; c < Config::kChannels; ++c) {
      args.sink.partials.at(strip.sample, strip.part, strip.channel + c) = moments[c];
    }
  }
}
