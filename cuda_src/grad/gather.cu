// Finishes an input's gradient. Each element gathers from its copies in the padding, and from the
// taps that the transposed convolution kept apart as channels.
#include "common/tensor.cuh"
#include "conv/geometry.cuh"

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
  View out;
  GatherAxis depth;
  GatherAxis height;
  GatherAxis width;
  Divisor channels;
  ARG Index count;
};

template <class Config>
DEVICE void run(const Args<Config>& args) {
  Index rest = Index(ptx::block_index()) * Config::kThreads + ptx::thread_index();
  if (rest >= args.count) {
    return;
  }
  const auto take = [&](const Divisor& size) {
    const auto [outer, index] = size.split(rest);
    rest = outer;
    return index;
  };
  Index channel = Config::kAcrossChannels ? take(args.channels) : 0;
  const Index x = take(args.width.size);
  const Index y = take(args.height.size);
  const Index z = take(args.depth.size);
  channel = Config::kAcrossChannels ? channel : take(args.channels);

  constexpr Padding kPadding = Config::kPadding;
  Real sum[1] = {};
  args.depth.template for_terms<kPadding>(z, [&](Index tap_z, Index plane) {
    args.height.template for_terms<kPadding>(y, [&](Index tap_y, Index row) {
      const Index first_tap = (channel * args.depth.taps + tap_z) * args.height.taps + tap_y;
      const Index first_column = (plane * args.height.sources + row) * args.width.sources;
      args.width.template for_terms<kPadding>(x, [&](Index tap_x, Index column) {
        const Site site = {rest, first_tap * args.width.taps + tap_x, first_column + column};
        sum[0] += Config::Input::load_one(args.terms, site);
      });
    });
  });
  const Index inner = (z * Index(args.height.size.value) + y) * Index(args.width.size.value) + x;
  using Output = typename Config::Output;
  Output::store_if(true, args.out, Output::address(args.out, {rest, channel, inner}), sum);
}
