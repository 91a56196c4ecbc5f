// All gradients of a layer or RMS norm in one pass.
//
// A team is part of a warp, a warp, a block or, when kAcrossBlocks, several blocks. It takes row
// after row, and each thread keeps to the same columns: their x and upstream gradient stay in its
// registers, and their sums for the weight and the bias in shared memory.
//
// Columns that a team of all blocks cannot hold are the surplus (kSurplus). They only count toward
// the row's totals here, and are read while the blocks wait for each other. A later launch makes
// their gradients from the two tables.
#include "common/mailbox.cuh"
#include "grad/tally.cuh"
#include "norm/block_moments.cuh"

template <class Config>
struct Args {
  View x;
  View upstream;
  View weight;
  View out;
  View sums;  // [part][column], for the bias. A part is a block, or a team of blocks.
  View products;
  ARG Real eps;
  ARG Index rows;
  ARG int row_length;
  ARG int slice_length;  // Of the columns that one block holds.
  ARG int surplus_length;
  Divisor team_blocks;
  ARG Index teams;
  ARG Totals* mailboxes;    // [row][block of the team]
  ARG Coefficients* norms;  // [row]
  ARG Coefficients* corrections;
};

// One thread's runs of a slice of a row, a round of all the slice's threads apart.
template <class Config, bool kFull = false>
struct Slice {
  static constexpr int kRound = Config::kRowThreads * Config::kRun;

  int first;
  int end;
  bool wanted = true;

  static DEVICE Slice from(int start, int length, const Args<Config>& args) {
    const int first = start + ptx::thread_index() % Config::kRowThreads * Config::kRun;
    return {first, lesser(start + length, args.row_length)};
  }

  DEVICE bool has(int r) const {
    return wanted && (kFull || r * kRound < end - first);
  }

  DEVICE Site site(Index row, int r) const {
    return {row, 0, first, has(r), r * kRound};
  }

  DEVICE Slice only_if(bool condition) const {
    return {first, end, condition};
  }
};

// Those that a thread holds.
template <class Config>
using Columns = Slice<Config, Config::kSurplus>;

// A run on its way from memory. Unpacking it any sooner than it is needed would wait for it.
template <class Array, int kRun>
struct Loaded {
  using Element = typename Array::Element;
  static constexpr int kBytes = sizeof(Element) * kRun;

  Bits<kBytes> bits;

  DEVICE void load_once(const View& view, Site site) {
    bits = ptx::load_once<kBytes>(Array::address(view, site), site.wanted);
  }

  DEVICE void load_cached(const View& view, Site site) {
    bits = ptx::load_stream<kBytes>(Array::address(view, site), site.wanted);
  }

  DEVICE void read(Real (&run)[kRun]) const {
    unpack<Element>(bits, run);
  }
};

template <int kValue, int kRun>
struct Loaded<Constant<kValue>, kRun> {
  DEVICE void load_cached(const View&, Site) {}

  DEVICE void read(Real (&run)[kRun]) const {
    Constant<kValue>::load({}, {}, run);
  }
};

template <class Config>
using WeightRun = Loaded<typename Config::Weight, Config::kRun>;

template <class Config>
struct RowRun {
  static constexpr int kRun = Config::kRun;

  Loaded<typename Config::Input, kRun> x;
  Loaded<typename Config::Upstream, kRun> upstream;

  // Loaded once, they also leave L2 first, which keeps the weight there.
  DEVICE void load(const Args<Config>& args, Site site) {
    x.load_once(args.x, site);
    upstream.load_once(args.upstream, site);
  }

  DEVICE void add_to(Tally<Config::kCentred>& tally, const WeightRun<Config>& weight) const {
    Real values[kRun];
    Real gradients[kRun];
    Real weights[kRun];
    x.read(values);
    upstream.read(gradients);
    weight.read(weights);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      gradients[i] *= weights[i];
    }
    tally.add(values, gradients);
  }
};

// What a thread keeps in shared memory for each of its runs.
template <class Config>
struct Kept {
  struct alignas(Config::kRun * sizeof(Real)) Sums {
    Real column[Config::kRun];
  };

  static constexpr int kSumsBytes = Config::kRuns * Config::kThreads * sizeof(Sums);
  static constexpr int kSumsAt = kMergeBytes<Totals>;
  static constexpr int kProductsAt = kSumsAt + Config::kStoresSums * kSumsBytes;
  static constexpr int kWeightsAt = kProductsAt + Config::kStoresProducts * kSumsBytes;

  template <class T = Sums>
  static DEVICE T& at(int offset, int r, int thread = ptx::thread_index()) {
    return (&shared_at<T>(offset))[r * Config::kThreads + thread];
  }

  static DEVICE void start(const Args<Config>& args, Columns<Config> own) {
#pragma unroll
    for (int r = 0; r < Config::kRuns; ++r) {
      if constexpr (Config::kStoresSums) {
        at(kSumsAt, r) = {};
      }
      if constexpr (Config::kStoresProducts) {
        at(kProductsAt, r) = {};
      }
      if (r < Config::kRememberedRuns) {
        WeightRun<Config> weight;
        weight.load_cached(args.weight, own.site(0, r));
        at<WeightRun<Config>>(kWeightsAt, r) = weight;
      }
    }
  }

  static DEVICE void add(int offset, int r, const Real (&terms)[Config::kRun]) {
    Sums sums = at(offset, r);
#pragma unroll
    for (int i = 0; i < Config::kRun; ++i) {
      sums.column[i] += terms[i];
    }
    at(offset, r) = sums;
  }

  // Adds up the block's teams, which share its runs out among them.
  template <class Array>
  static DEVICE void store(int offset, const View& view, Index part, Columns<Config> own) {
    constexpr int kTeams = Config::kThreads / Config::kRowThreads;
    for (int r = ptx::thread_index() / Config::kRowThreads; r < Config::kRuns; r += kTeams) {
      Real total[Config::kRun] = {};
      for (int team = 0; team < kTeams; ++team) {
        const Sums sums =
            at(offset, r, team * Config::kRowThreads + ptx::thread_index() % Config::kRowThreads);
#pragma unroll
        for (int i = 0; i < Config::kRun; ++i) {
          total[i] += sums.column[i];
        }
      }
      Array::store_if(own.has(r), view, Array::address(view, own.site(part, r)), total);
    }
  }
};

// Calls `use` with the number and the weight of each run, and loads the weights kBatch runs ahead.
template <class Config, class Use>
DEVICE void for_each_run(const Args<Config>& args, Columns<Config> own, Use use) {
  constexpr int kAhead = 2 * Config::kBatch;
  WeightRun<Config> weights[Config::kRuns];
#pragma unroll
  for (int r = 0; r < Config::kRuns + kAhead; ++r) {
    if (const int due = r - kAhead; due >= 0) {
      if (due < Config::kRememberedRuns) {
        weights[due] = Kept<Config>::template at<WeightRun<Config>>(Kept<Config>::kWeightsAt, due);
      }
      use(due, weights[due]);
    }
    if (r >= Config::kRememberedRuns && r < Config::kRuns) {
      weights[r].load_cached(args.weight, own.site(0, r));
    }
  }
}

// The first rounds of a block's slice.
template <class Config, bool kFull>
DEVICE void prefetch(const Args<Config>& args, Index row, Slice<Config, kFull> slice) {
  constexpr int kLine = 128 / sizeof(typename Config::Input::Element);
  const int start = slice.first - ptx::thread_index() * Config::kRun;
  const int offset = ptx::thread_index() * kLine;
  if (slice.wanted && offset < lesser(slice.end - start, Config::kPrefetchRuns * slice.kRound)) {
    const Site site = {row, 0, start + offset};
    ptx::prefetch_to_l2(Config::Input::address(args.x, site));
    ptx::prefetch_to_l2(Config::Upstream::address(args.upstream, site));
  }
}

template <class Config>
DEVICE Tally<Config::kCentred> tally_of_surplus(const Args<Config>& args, Index row,
                                                Slice<Config> rest) {
  Tally<Config::kCentred> tally;
#pragma unroll 1
  for (; Config::kSurplus && rest.has(0); rest.first += Config::kBatch * rest.kRound) {
    RowRun<Config> runs[Config::kBatch];
    WeightRun<Config> weights[Config::kBatch];
#pragma unroll
    for (int r = 0; r < Config::kBatch; ++r) {
      runs[r].load(args, rest.site(row, r));
      weights[r].load_cached(args.weight, rest.site(0, r));
    }
#pragma unroll
    for (int r = 0; r < Config::kBatch; ++r) {
      if (rest.has(r)) {
        runs[r].add_to(tally, weights[r]);
      }
    }
    tally.follow_mean();
  }
  return tally;
}

template <class Config>
DEVICE Totals merge_in_block(const Totals& own, int turn) {
  const Totals totals = merge_lanes<lesser(Config::kRowThreads, 32)>(own);
  if constexpr (Config::kRowThreads > 32) {
    return merge_warps<Config::kRowThreads / 32>(totals, turn);
  } else {
    return totals;
  }
}

// Each warp collects from 32 blocks.
template <class Config>
DEVICE Totals merge_in_team(const Totals* mailboxes, int blocks) {
  Totals totals = {};
  if (ptx::warp_index() * 32 < blocks) {
    Totals letters[1];
    collect_letters(letters,
                    [&](int) { return mailboxes + lesser(ptx::thread_index(), blocks - 1); });
    totals = merge_lanes<32>(ptx::thread_index() < blocks ? letters[0] : Totals{});
  }
  return merge_warps<Config::kThreads / 32>(totals, 1);
}

// A row's way back, once its totals are known.
template <class Config>
struct Way {
  static constexpr int kRun = Config::kRun;

  Coefficients norm;
  Coefficients correction;

  DEVICE Way(const Totals& totals, Real eps) : norm(coefficients_of(totals.moments, eps, 1, 0)) {
    const Real product = totals.product * norm.scale + totals.sum * norm.shift;
    correction = correction_of<Config::kCentred>(totals.sum, product, totals.moments.count);
  }

  DEVICE void go_back(const Args<Config>& args, Site site, int r, const RowRun<Config>& run,
                      const WeightRun<Config>& weight) const {
    Real values[kRun];
    Real upstream[kRun];
    Real weights[kRun];
    run.x.read(values);
    run.upstream.read(upstream);
    weight.read(weights);
    Real products[kRun];
    Real gradients[kRun];
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const Real normalized = norm.normalize(values[i]);
      products[i] = site.wanted ? upstream[i] * normalized : 0;
      gradients[i] = (upstream[i] * weights[i] + correction.normalize(normalized)) * norm.scale;
    }
    using Output = typename Config::Output;
    Output::store_if(site.wanted, args.out, Output::address(args.out, site), gradients);
    if constexpr (Config::kStoresSums) {
      Kept<Config>::add(Kept<Config>::kSumsAt, r, upstream);
    }
    if constexpr (Config::kStoresProducts) {
      Kept<Config>::add(Kept<Config>::kProductsAt, r, products);
    }
  }
};

template <class Config>
DEVICE void run(const Args<Config>& args) {
  constexpr int kBlockTeams = Config::kThreads / Config::kRowThreads;
  const int blocks = args.team_blocks.value;
  const auto [part, member] = args.team_blocks.split(ptx::block_index());
  const auto own = Columns<Config>::from(member * args.slice_length, args.slice_length, args);
  const int surplus_start = blocks * args.slice_length + member * args.surplus_length;
  const auto surplus = Slice<Config>::from(surplus_start, args.surplus_length, args);

  // A team whose rows have run out keeps step with the others of its block, without columns.
  const int in_block = kBlockTeams == 1 ? 0 : ptx::thread_index() / Config::kRowThreads;
  Index row = Index(part) * kBlockTeams + in_block;
  Kept<Config>::start(args, own);
  Tally<Config::kCentred> tally = tally_of_surplus(args, row, surplus);
  RowRun<Config> held[Config::kRuns];
#pragma unroll
  for (int r = 0; r < Config::kRuns; ++r) {
    held[r].load(args, own.only_if(row < args.rows).site(row, r));
  }

  for (int turn = 0; row - in_block < args.rows; row += args.teams, turn ^= 1) {
    const Index next = row + args.teams;
    const bool goes_on = next < args.rows;
    const Columns<Config> columns = own.only_if(row < args.rows);
    const Columns<Config> next_columns = own.only_if(goes_on);

    // The row's totals.
    for_each_run(args, own, [&](int r, const WeightRun<Config>& weight) {
      if (columns.has(r)) {
        held[r].add_to(tally, weight);
      }
      if ((r & (r + 1)) == 0) {
        tally.follow_mean();
      }
    });
    if constexpr (Config::kSurplus) {
      prefetch(args, next, surplus.only_if(goes_on));
    }
    Totals totals = merge_in_block<Config>(tally.totals(), Config::kAcrossBlocks ? 0 : turn);
    tally = {};
    if constexpr (Config::kAcrossBlocks) {
      Totals* mailboxes = args.mailboxes + row * blocks;
      if (ptx::thread_index() == 0) {
        post_letter(mailboxes + member, totals);
      }
      tally = tally_of_surplus(args, next, surplus.only_if(goes_on));
      prefetch(args, next, next_columns);
      totals = merge_in_team<Config>(mailboxes, blocks);
    }

    // Its gradients. Each run's registers go straight to the next row.
    const Way<Config> way(totals, args.eps);
    if (Config::kSurplus && member == 0 && ptx::thread_index() == 0) {
      args.norms[row] = way.norm;
      args.corrections[row] = way.correction;
    }
    for_each_run(args, own, [&](int r, const WeightRun<Config>& weight) {
      way.go_back(args, columns.site(row, r), r, held[r], weight);
      held[r].load(args, next_columns.site(next, r));
    });
  }

  ptx::sync_block();
  if constexpr (Config::kStoresSums) {
    Kept<Config>::template store<typename Config::Sums>(Kept<Config>::kSumsAt, args.sums, part,
                                                        own);
  }
  if constexpr (Config::kStoresProducts) {
    Kept<Config>::template store<typename Config::Products>(Kept<Config>::kProductsAt,
                                                            args.products, part, own);
  }
}
