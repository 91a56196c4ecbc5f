// Writes the results that the filtered blocks hold. With kRepairs a NaN stays within the filter's
// reach.
#include "filter/spectra.cuh"

template <class Config>
struct Args {
  Correlation<Config> correlation;
  Sink<Config> sink;
  Blocks blocks;
  Walk walk;
};

// Writes the sum if it is finite or needs no repair; or else, with kAgain, writes the right one.
template <bool kAgain, class Config, int kParts>
DEVICE void write(const Args<Config>& args, const Block& block, const Spot& spot, bool exists,
                  const Number<kParts>& sum) {
  const Index plane = block.corner.plane + spot.plane;
  const Index row = block.corner.row + spot.row;
  const Index column = block.corner.column + spot.column;
  Place place = args.correlation.frame.in_result(block.stack, plane, row, column);
  place.site.wanted &= exists && block.exists && (Config::kRepairs && !is_finite(sum)) == kAgain;
  if constexpr (!kAgain) {
    args.sink.write(place, sum);
  } else if (place.site.wanted) {
    args.sink.write(place, args.correlation.sum(block.combination, plane, row, column));
  }
}

// Returns whether all the thread's sums are finite.
template <bool kAgain, class Config>
DEVICE bool write_all(const Args<Config>& args) {
  constexpr int kParts = Correlation<Config>::kParts;
  const int box = args.walk.box();
  const Block block(args.correlation.frame, args.blocks, box * (1 + Config::kPairs));
  const Block partner(args.correlation.frame, args.blocks, box * 2 + 1);
  bool finite = true;
  const auto visit = [&](int, const Spot& spot, bool exists) {
    const Index offset = args.blocks.offset(box, spot);
    const auto sums =
        Config::kHalves
            ? number_of<2>(load_element<Real>(args.blocks.data, offset, exists))
            : number_of<2>(load_element<Complex<Real>>(args.blocks.data, offset, exists));
    finite &= is_finite(sums);
    if constexpr (kParts == 2) {
      write<kAgain>(args, block, spot, exists, sums);
    } else {
      write<kAgain>(args, block, spot, exists, Number<1>{{sums.part[0]}});
    }
    if constexpr (Config::kPairs) {
      write<kAgain>(args, partner, spot, exists, Number<1>{{sums.part[1]}});
    }
  };
  args.walk.template for_each<Config::kThreads, kAgain ? 1 : Walk::kRounds>(visit);
  return finite;
}

template <class Config>
DEVICE void run(const Args<Config>& args) {
  const bool finite = write_all<false>(args);
  if constexpr (Config::kRepairs) {
    if (!finite) {
      write_all<true>(args);
    }
  }
}
