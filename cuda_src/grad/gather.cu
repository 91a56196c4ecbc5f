// Finishes an input's gradient. Each element gathers from its copies in the padding, and from the
// taps that the transposed convolution kept apart as channels.
//
// kLanes lanes take a part of a channel, which has kRounds positions for each.
#include "conv/geometry.cuh"
#include "conv/patch.cuh"

// Term t of source coordinate s belongs to padded coordinate s * stride + t * dilation.
struct GatherAxis {
  Divisor size;
  ARG Index before;
  ARG Index after;
  ARG Index sources;
  ARG Index taps;
  Divisor stride;
  ARG Index dilation;

  // Calls `visit` with the tap and source coordinate of each of an element's terms, in fixed order.
  template <Padding kPadding, class Visit>
  DEVICE void for_terms(Index index, Visit visit) const {
    const Index copies = kPadding == kZeros ? 0 : before + after;
    for (Index i = -1; i < copies; ++i) {
      const Index padded = i < 0 ? before + index : i < before ? i : i + Index(size.value);
      Index element = padded - before;
      fold<kPadding>(element, size.value);
      for (Index tap = 0; element == index && tap < taps && tap * dilation <= padded; ++tap) {
        const auto [source, between] = stride.split(padded - tap * dilation);
        if (between == 0 && source < sources) {
          visit(tap, source);
        }
      }
    }
  }
};

template <class Config>
struct Args {
  View terms;
  Sink<Config> sink;
  GatherAxis depth;
  GatherAxis height;
  GatherAxis width;
  Divisor channels;
  Divisor parts;  // Of a sample.
  ARG Index positions;
  ARG Index samples;
};

template <class Config>
DEVICE Real gathered(const Args<Config>& args, Index sample, Index channel, Index position) {
  constexpr Padding kPadding = Config::kPadding;
  const Split<Index> in_row = args.width.size.split(position);
  const Split<Index> in_plane = args.height.size.split(in_row.quotient);
  Real sum = 0;
  args.depth.template for_terms<kPadding>(in_plane.quotient, [&](Index tap_z, Index plane) {
    args.height.template for_terms<kPadding>(in_plane.remainder, [&](Index tap_y, Index row) {
      const Index first_tap = (channel * args.depth.taps + tap_z) * args.height.taps + tap_y;
      const Index first_column = (plane * args.height.sources + row) * args.width.sources;
      args.width.template for_terms<kPadding>(in_row.remainder, [&](Index tap_x, Index column) {
        const Site site = {sample, first_tap * args.width.taps + tap_x, first_column + column};
        sum += Config::Input::load_one(args.terms, site);
      });
    });
  });
  return sum;
}

template <class Config>
DEVICE void run(const Args<Config>& args) {
  constexpr int kLanes = Config::kLanes;
  Index rest =
      Index(ptx::block_index()) * (Config::kThreads / kLanes) + ptx::thread_index() / kLanes;
  const auto take = [&](const Divisor& size) {
    const auto [outer, index] = size.split(rest);
    rest = outer;
    return index;
  };
  Index channel = Config::kAcrossChannels ? take(args.channels) : 0;
  const Index part = take(args.parts);
  channel = Config::kAcrossChannels ? channel : take(args.channels);
  const Index sample = rest;
  if (sample >= args.samples) {
    return;
  }

  TermSums<1> terms;
#pragma unroll 1
  for (int round = 0; round < Config::kRounds; ++round) {
    const Index position = (part * Config::kRounds + round) * kLanes + ptx::thread_index() % kLanes;
    if (position < args.positions) {
      const Places<1> places = {{sample}, {position}, {true}};
      const PatchStore<Config, 1, 1> store(args.sink, places, channel, channel + 1);
      Real patch[1][1] = {{gathered(args, sample, channel, position)}};
      store.store(patch, &terms);
    }
  }
  if constexpr (Config::kSums) {
    terms.template leave<kLanes>(args.sink.partials, sample, part, channel, channel + 1);
  }
}
