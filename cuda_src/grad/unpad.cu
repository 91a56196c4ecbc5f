// The gradient of a padding that repeats its input: each element gathers those of all its copies.
#include "common/tensor.cuh"
#include "conv/geometry.cuh"

struct PaddedAxis {
  Divisor size;
  ARG Index before;
  ARG Index after;

  // Calls `visit` with each padded coordinate that holds element `index`, in a fixed order.
  template <Padding kPadding, class Visit>
  DEVICE void for_copies(Index index, Visit visit) const {
    visit(before + index);
    for (Index i = 0; i < before + after; ++i) {
      const Index padded = i < before ? i : i + Index(size.value);
      Index source = padded - before;
      fold<kPadding>(source, size.value);
      if (source == index) {
        visit(padded);
      }
    }
  }

  DEVICE Index padded_size() const {
    return before + Index(size.value) + after;
  }
};

template <class Config>
struct Args {
  View padded;
  View out;
  PaddedAxis depth;
  PaddedAxis height;
  PaddedAxis width;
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
  args.depth.template for_copies<kPadding>(z, [&](Index plane) {
    args.height.template for_copies<kPadding>(y, [&](Index row) {
      const Index start = (plane * args.height.padded_size() + row) * args.width.padded_size();
      args.width.template for_copies<kPadding>(x, [&](Index column) {
        sum[0] += Config::Input::load_one(args.padded, {rest, channel, start + column});
      });
    });
  });
  const Index inner = (z * Index(args.height.size.value) + y) * Index(args.width.size.value) + x;
  using Output = typename Config::Output;
  Output::store_if(true, args.out, Output::address(args.out, {rest, channel, inner}), sum);
}
