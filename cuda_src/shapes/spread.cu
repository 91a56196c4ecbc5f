// Makes each result a weighted sum of a few sources: upsampling, and the gradients of windows.
//
// Along each axis a result has a fixed number of terms. It gathers them, so their order is fixed.
#include "shapes/places.cuh"

// The last three give gradients. For upsampling, Strides are the factors and Paddings crop.
enum Spreading { kNearest, kLinear, kFromLinear, kFromMax, kFromMean };

// With kAlignsCorners, so many gaps between elements cover the same length on either side.
struct Gaps {
  Divisor long_side;
  Divisor short_side;
};

template <class Config>
struct Args {
  View x;
  View out;
  typename Config::Pre pre;
  typename Config::Post post;
  Places<Config> places;
  View winners;
  Gaps gaps[Config::kRank];
};

struct Term {
  Index source = 0;
  Real weight = 1;
  bool exists = true;
  int tap = 0;
};

// `run * width + offset`. Only `run` is unknown when compiling, so the results of a run can be seen
// to share their sources.
struct Position {
  Index run;
  int width;
  int offset;

  DEVICE Index value() const {
    return run * width + offset;
  }

  // Rounds down. The position is at least `-by`.
  DEVICE Split<Index> over(int by) const {
    if (width % by == 0) {
      return {run * (width / by) + (offset + by) / by - 1, (offset + by) % by};
    }
    return {(value() + by) / by - 1, (value() + by) % by};
  }
};

// One of the two elements of the short side that a position of the long side mixes.
template <class Config>
DEVICE Term linear_term(const Args<Config>& args, int axis, Position at, Index size, int upper) {
  const int factor = Config::Strides::at(axis);
  Index lower;
  Real share;
  if constexpr (Config::kAlignsCorners) {
    const Divisor& gaps = args.gaps[axis].long_side;
    const auto [whole, rest] = gaps.split(static_cast<long long>(at.value()) * (size - 1));
    lower = whole;
    share = Real(Index(upper ? rest : gaps.value - rest)) * ptx::reciprocal(Real(gaps.value));
  } else {
    const Position doubled = {at.run, 2 * at.width, 2 * at.offset + 1 - factor};
    const auto [whole, rest] = doubled.over(2 * factor);
    lower = whole;
    share = Real(upper ? rest : 2 * factor - rest) * (Real(0.5) / factor);
  }
  return {lesser(greater(lower + upper, Index(0)), size - 1), share};
}

template <class Config>
DEVICE Term term_from_linear(const Args<Config>& args, int axis, Position at, int index) {
  const int factor = Config::Strides::at(axis);
  const Index sources = args.places.extents[axis].sources;
  Index first = at.value() * factor - (factor + 1) / 2;
  if constexpr (Config::kAlignsCorners) {
    const auto& [long_side, short_side] = args.gaps[axis];
    const long long before = greater(at.value() - 1, Index(0));
    first = short_side.split(before * long_side.value + short_side.value - 1).quotient;
  }
  const bool inside = first + index >= 0 && first + index < sources;
  Term term = {inside ? first + index : 0, 0, false};
#pragma unroll
  for (int upper = 0; upper < 2; ++upper) {
    const Term mixed = linear_term(args, axis, {term.source, 1, 0}, sources / factor, upper);
    const bool is_own = inside && mixed.source == at.value();
    term.weight += is_own ? mixed.weight : 0;
    term.exists |= is_own;
  }
  return term;
}

// One of the windows that may hold a position. With a dilation there is a term for each tap.
template <class Config>
DEVICE Term term_from_pool(const Extent& extent, int axis, Position at, int index) {
  const int stride = Config::Strides::at(axis);
  const int dilation = Config::Dilations::at(axis);
  const int taps = Config::Taps::at(axis);
  Term term;
  if (dilation > 1) {
    const Index start = at.value() - index * dilation;
    term = {start / stride, 1, start % stride == 0, index};
  } else {
    const auto [last, tap] = at.over(stride);
    term = {last - index, 1, tap + index * stride < taps, int(tap) + index * stride};
  }
  term.exists &= term.source >= 0 && term.source < extent.sources;
  if constexpr (Config::kKind == kFromMean) {
    const Index start = term.source * stride - Config::Paddings::at(axis);
    term.weight = ptx::reciprocal(extent.counted(start, taps));
  }
  return term;
}

template <class Config>
DEVICE Term term_along(const Args<Config>& args, int axis, Position at, int index) {
  const Extent& extent = args.places.extents[axis];
  at.offset += Config::Paddings::at(axis);
  if constexpr (Config::kKind >= kFromMax) {
    return term_from_pool<Config>(extent, axis, at, index);
  } else if (Config::kKind == kNearest || Config::Strides::at(axis) == 1) {
    return {at.over(Config::Strides::at(axis)).quotient};
  } else if constexpr (Config::kKind == kLinear) {
    return linear_term(args, axis, at, extent.sources, index);
  } else {
    return term_from_linear(args, axis, at, index);
  }
}

template <class Config>
DEVICE Term term_of(const Args<Config>& args, const Place<Config>& place, int result, int index) {
  Term whole;
#pragma unroll
  for (int axis = 0; axis < Config::kRank; ++axis) {
    const int width = Places<Config>::width(axis);
    const Position at = {place.run[axis], width, width > 1 ? result : 0};
    const Term term = term_along(args, axis, at, Config::Terms::digit(index, axis, Config::kRank));
    whole = {whole.source * args.places.extents[axis].sources + term.source,
             whole.weight * term.weight, whole.exists && term.exists,
             whole.tap * Config::Taps::at(axis) + term.tap};
  }
  return whole;
}

// Results that are channels of one position share their terms, and each load serves them all.
template <class Config>
DEVICE void add_term(const Args<Config>& args, const Place<Config>& place, int index,
                     Real (&sums)[Config::kResults]) {
  constexpr int kRun = Config::kAcrossChannels ? Config::kResults : 1;
#pragma unroll
  for (int first = 0; first < Config::kResults; first += kRun) {
    const Term term = term_of(args, place, first, index);
    const Site site = {place.site.sample, place.site.channel, term.source, term.exists};
    Real values[kRun];
    int winners[kRun] = {};
    Config::Input::load(args.x, site, values);
    if constexpr (Config::kKind == kFromMax) {
      Config::Winners::load(args.winners, site, winners);
    }
    args.pre.apply(site, values);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      Real& sum = sums[first + i];
      const Real added = Config::kKind == kNearest ? values[i] : sum + term.weight * values[i];
      sum = term.exists & (Config::kKind != kFromMax || winners[i] == term.tap) ? added : sum;
    }
  }
}

template <class Config>
DEVICE void run(const Args<Config>& args) {
  using Output = typename Config::Output;
  constexpr int kTerms = Config::Terms::product(0, Config::kRank);
  Place<Config> places[Config::kRounds];
  Real sums[Config::kRounds][Config::kResults] = {};
#pragma unroll
  for (int round = 0; round < Config::kRounds; ++round) {
    places[round] = args.places.of_round(round);
  }
#pragma unroll 1
  for (int first = 0; first < kTerms; first += Config::kTermsAtOnce) {
#pragma unroll
    for (int i = 0; i < Config::kTermsAtOnce * Config::kRounds; ++i) {
      const int round = i % Config::kRounds;
      add_term(args, places[round], first + i / Config::kRounds, sums[round]);
    }
  }
#pragma unroll
  for (int round = 0; round < Config::kRounds; ++round) {
    const Site site = places[round].site;
    args.post.apply(site, sums[round]);
    Output::store_if(site.wanted, args.out, Output::address(args.out, site), sums[round]);
  }
}
