// Pools windows straight from memory. Where they overlap, the caches serve the repeats.
//
// If kSlides, a thread loads a stretch of each row in packs of kRun, and all its windows share
// that. Otherwise each load is one tap of all its results.
#include "shapes/infinity.cuh"
#include "shapes/places.cuh"

// kWinner gives the index of the tap that holds the first maximum, for the gradient.
enum Pooling { kMax, kWinner, kSum, kMean };

template <class Config>
struct Args {
  View x;
  View out;
  typename Config::Pre pre;
  typename Config::Post post;
  Places<Config> places;
};

template <class Config>
struct Window {
  static constexpr int kNoTap = Config::Taps::product(0, Config::kRank);

  Real value = Config::kKind >= kSum ? 0 : -infinity();
  int winner = kNoTap;

  DEVICE void take(bool inside, Real next, int tap) {
    if constexpr (Config::kKind == kWinner) {
      const bool wins = inside && (winner == kNoTap || (value == value && !(next <= value)));
      value = wins ? next : value;
      winner = wins ? tap : winner;
    } else {
      // Around an `if`, the compiler would wait for each load before it issues the next.
      const Real taken = Config::kKind == kMax ? maximum(value, next) : value + next;
      value = inside ? taken : value;
    }
  }
};

// The loads that serve one row of a thread's windows.
template <class Config>
struct Stretch {
  static constexpr int kLast = Config::kRank - 1;
  static constexpr int kRowAxes = Config::kRank - Config::kSlides;
  static constexpr int kRows = Config::Taps::product(0, kRowAxes);
  static constexpr int kTaps = Config::Taps::product(kRowAxes, Config::kRank);
  static constexpr int kStride = Config::Strides::at(kLast);
  static constexpr int kDilation = Config::Dilations::at(kLast);
  // From the start of the first pack to that of the first window.
  static constexpr int kLead =
      Config::kSlides ? -Config::Paddings::at(kLast) & (Config::kRun - 1) : 0;

  // The tap of a result's window that meets an element, or -1.
  static DEVICE constexpr int tap(int result, int element) {
    if (!Config::kSlides) {
      return result == element ? 0 : -1;
    }
    const int distance = element - kLead - result * kStride;
    const bool meets = distance >= 0 && distance % kDilation == 0 && distance / kDilation < kTaps;
    return meets ? distance / kDilation : -1;
  }
};

template <class Config>
DEVICE Index window_start(const Place<Config>& place, int axis) {
  return place.run[axis] * Places<Config>::width(axis) * Config::Strides::at(axis) -
         Config::Paddings::at(axis);
}

template <class Config>
DEVICE Site site_of_load(const Args<Config>& args, const Place<Config>& place, int row, int load) {
  using Row = Stretch<Config>;
  Site site = {place.site.sample, place.site.channel, 0};
#pragma unroll
  for (int axis = 0; axis < Config::kRank; ++axis) {
    const int offset = axis < Row::kRowAxes ? Config::Taps::digit(row, axis, Row::kRowAxes) *
                                                  Config::Dilations::at(axis)
                                            : load * Config::kRun - Row::kLead;
    const Index start = window_start(place, axis);
    const Index size = args.places.extents[axis].sources;
    site.wanted &= offset >= Config::Paddings::at(axis) || start + offset >= 0;
    site.wanted &= !Config::Overhangs::at(axis) || start + offset < size;
    site.inner = site.inner * size + start + (axis < Row::kLast ? offset : 0);
    site.ahead = offset;
  }
  return site;
}

template <class Config>
DEVICE void take_row(const Args<Config>& args, const Place<Config>& place, int row,
                     Window<Config> (&windows)[Config::kResults]) {
  using Row = Stretch<Config>;
#pragma unroll
  for (int load = 0; load < Config::kLoads; ++load) {
    const Site site = site_of_load(args, place, row, load);
    Real values[Config::kRun];
    Config::Input::load(args.x, site, values);
    args.pre.apply(site, values);
#pragma unroll
    for (int i = 0; i < Config::kRun; ++i) {
#pragma unroll
      for (int result = 0; result < Config::kResults; ++result) {
        if (const int tap = Row::tap(result, load * Config::kRun + i); tap >= 0) {
          windows[result].take(site.wanted, values[i], row * Row::kTaps + tap);
        }
      }
    }
  }
}

template <class Config>
DEVICE Real counted(const Args<Config>& args, const Place<Config>& place, int result) {
  Real count = 1;
#pragma unroll
  for (int axis = 0; axis < Config::kRank; ++axis) {
    const int ahead = Places<Config>::width(axis) > 1 ? result * Config::Strides::at(axis) : 0;
    const Index start = window_start(place, axis) + ahead;
    const bool is_whole = !Config::Paddings::at(axis) && !Config::Overhangs::at(axis);
    const int taps = Config::Taps::at(axis);
    count *= is_whole ? taps : args.places.extents[axis].counted(start, taps);
  }
  return count;
}

template <class Config>
DEVICE void store(const Args<Config>& args, const Place<Config>& place,
                  const Window<Config> (&windows)[Config::kResults]) {
  using Output = typename Config::Output;
  Real values[Config::kResults];
  int winners[Config::kResults];
#pragma unroll
  for (int i = 0; i < Config::kResults; ++i) {
    const Real share = Config::kKind == kMean ? ptx::reciprocal(counted(args, place, i)) : 1;
    values[i] = windows[i].value * share;
    winners[i] = windows[i].winner;
  }
  auto* target = Output::address(args.out, place.site);
  if constexpr (Config::kKind == kWinner) {
    Output::store_if(place.site.wanted, args.out, target, winners);
  } else {
    args.post.apply(place.site, values);
    Output::store_if(place.site.wanted, args.out, target, values);
  }
}

template <class Config>
DEVICE void run(const Args<Config>& args) {
  Place<Config> places[Config::kRounds];
  Window<Config> windows[Config::kRounds][Config::kResults];
#pragma unroll
  for (int round = 0; round < Config::kRounds; ++round) {
    places[round] = args.places.of_round(round);
  }
#pragma unroll 1
  for (int first = 0; first < Stretch<Config>::kRows; first += Config::kRowsAtOnce) {
#pragma unroll
    for (int i = 0; i < Config::kRowsAtOnce * Config::kRounds; ++i) {
      const int round = i % Config::kRounds;
      take_row(args, places[round], first + i / Config::kRounds, windows[round]);
    }
  }
#pragma unroll
  for (int round = 0; round < Config::kRounds; ++round) {
    store(args, places[round], windows[round]);
  }
}
