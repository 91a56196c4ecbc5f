// Separable filters along up to three axes, which read and write the data once.
//
// A block has a tile of the result's planes. Each thread loads part of a column and filters it in
// registers, into a sheet in shared memory. From there it filters runs along the rows. For a third
// axis the block marches through the planes, and keeps the unfinished sums in registers.
//
// The elements of a column are kLanes apart: colours, or the kParts parts of complex numbers.
#include "filter/terms.cuh"

template <class Config>
struct Args {
  Frame<Config> frame;
  Source<Config> x;
  Sink<Config> sink;
  View earlier;      // The total of the terms that other launches have computed.
  ARG Index planes;  // Of a block.
  ARG Real taps[Config::kTapCount];
};

template <class Config>
class Tile {
  using Sheets = typename Config::Sheets;
  using Terms = typename Config::Terms;
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kLanes = Config::kLanes;
  static constexpr int kRun = 16 / sizeof(Real);
  static constexpr int kRows = Config::kGroups * Config::kGroupRows;
  static constexpr int kHalo = (Config::kColumnWindow - 1) * kLanes;
  static constexpr int kColumns = Config::kTileColumns + kHalo;
  static constexpr int kPitch = (kColumns + kRun - 1) / kRun * kRun;
  static constexpr int kLoads = Config::kGroupRows + Config::kRowWindow - 1;
  static constexpr int kAhead = lesser(kLoads, Config::kLoadsAhead);
  static constexpr int kStrips = Config::kGroups * kColumns;
  static constexpr int kStripRounds = (kStrips + kThreads - 1) / kThreads;
  static constexpr int kRowRuns = Config::kTileColumns / kRun;
  static constexpr int kRuns = Config::kTileRows * kRowRuns;
  static constexpr int kRunRounds = (kRuns + kThreads - 1) / kThreads;
  static constexpr bool kMarches = Config::kDepthWindow > 1;

  // Shared memory holds the sheets, twice for a march; a run for each thread; and the rows'
  // sources.
  static constexpr int kSheetBytes = kRows * kPitch * sizeof(Real);
  static constexpr int kRunsStart = (1 + kMarches) * Sheets::kCount * kSheetBytes;
  static constexpr int kSourcesStart = kRunsStart + !Config::kStoresRuns * kThreads * 16;

  // A thread's part of a column.
  struct Strip {
    int first_row;
    int column;
    Index source;
    typename Config::Input loaded[kLoads];
  };

  // For each term and place of the window, the sums that wait for the planes after that place.
  using Waiting = Real[Terms::kCount][Config::kDepthWindow][kRun];

 public:
  DEVICE explicit Tile(const Args<Config>& args)
      : args(args),
        frame(args.frame),
        stack(frame.stack(block)),
        first_plane(frame.depth().part(block) * args.planes),
        first_row(frame.rows().part(block) * Config::kTileRows),
        first_column(frame.columns().part(block) * Config::kTileColumns) {}

  DEVICE void compute() const {
    Strip strips[kStripRounds];
    find_sources(strips);
    Waiting waiting[kMarches ? kRunRounds : 1] = {};
    const Index planes = kMarches ? lesser(args.planes, frame.depth().length - first_plane) : 1;
    const Index steps = planes + Config::kDepthWindow - 1;
    Index plane = plane_at(0);
    load_ahead(plane, strips);
#pragma unroll 1
    for (Index step = 0; step < steps; ++step) {
      const int sheets = step % 2 * Sheets::kCount * kSheetBytes;
      const bool filled = Config::kFills && plane == kFilled;
      filter_rows(plane, strips, sheets);
      ptx::sync_block();
      if (step + 1 < steps) {
        plane = plane_at(step + 1);
        load_ahead(plane, strips);
      }
      constexpr int kUnrolled = kMarches ? kRunRounds : 1;
#pragma unroll kUnrolled
      for (int round = 0; round < kRunRounds; ++round) {
        const int run = round * kThreads + ptx::thread_index();
        Real values[Terms::kCount][kRun];
        filter_columns(lesser(run, kRuns - 1), sheets, values);
        filter_depth(filled, waiting[kMarches ? round : 0], values);
        if (step >= Config::kDepthWindow - 1) {
          finish(first_plane + step - (Config::kDepthWindow - 1), run, values);
        }
      }
    }
  }

 private:
  DEVICE Index plane_at(Index step) const {
    return frame.source(frame.depth(), first_plane + step);
  }

  static DEVICE Index& row_source(int row) {
    return shared_at<Index>(kSourcesStart + row * sizeof(Index));
  }

  DEVICE void find_sources(Strip (&strips)[kStripRounds]) const {
#pragma unroll 1
    for (int row = ptx::thread_index(); row < kRows + Config::kRowWindow - 1; row += kThreads) {
      row_source(row) = frame.source(frame.rows(), first_row + row);
    }
#pragma unroll
    for (int round = 0; round < kStripRounds; ++round) {
      const unsigned index = lesser(round * kThreads + ptx::thread_index(), kStrips - 1);
      Strip& strip = strips[round];
      strip.first_row = index / kColumns * Config::kGroupRows;
      strip.column = index % kColumns;
      const Index element = first_column + strip.column;
      const Index source = frame.source(frame.columns(), element / kLanes);
      strip.source = source == kFilled ? kFilled : source * kLanes + element % kLanes;
    }
    ptx::sync_block();
  }

  DEVICE Place place_of(Index plane, const Strip& strip, int i) const {
    return frame.in_value(stack, plane, row_source(strip.first_row + i), strip.source);
  }

  DEVICE Real fill_of(int column) const {
    return Config::kParts == 2 && column % 2 ? args.x.fill[1] : args.x.fill[0];
  }

  DEVICE typename Config::Input load(Index plane, const Strip& strip, int i) const {
    return args.x.load({place_of(plane, strip, i).offset, {}});
  }

  DEVICE void load_ahead(Index plane, Strip (&strips)[kStripRounds]) const {
#pragma unroll
    for (Strip& strip : strips) {
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        strip.loaded[i] = load(plane, strip, i);
      }
    }
  }

  DEVICE void filter_rows(Index plane, Strip (&strips)[kStripRounds], int sheets) const {
#pragma unroll
    for (int round = 0; round < kStripRounds; ++round) {
      if (round * kThreads + ptx::thread_index() < kStrips) {
        filter_strip(plane, strips[round], sheets);
      }
    }
  }

  DEVICE void filter_strip(Index plane, Strip& strip, int sheets) const {
    const Real fill = fill_of(strip.column);
    const int start = sheets + (strip.first_row * kPitch + strip.column) * sizeof(Real);
    Real sums[Sheets::kCount][Config::kGroupRows] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const Site site = place_of(plane, strip, i).site;
      const Real value = site.wanted ? args.x.finish(strip.loaded[i], site).part[0] : fill;
      if (i + kAhead < kLoads) {
        strip.loaded[i + kAhead] = load(plane, strip, i + kAhead);
      }
#pragma unroll
      for (int sheet = 0; sheet < Sheets::kCount; ++sheet) {
        const Pass pass = Sheets::at(sheet);
#pragma unroll
        for (int r = 0; r < Config::kGroupRows; ++r) {
          Real& sum = sums[sheet][r];
          sum = pass.step(args.taps, i - r, value, sum);
          if (i - r == pass.last()) {
            const bool filled = Config::kFills && strip.source == kFilled;
            shared_at<Real>(start + sheet * kSheetBytes + r * kPitch * sizeof(Real)) =
                filled ? fill : rounded(sum, pass.rounds);
          }
        }
      }
    }
  }

  DEVICE void filter_columns(unsigned run, int sheets, Real (&values)[Terms::kCount][kRun]) const {
    const int start = sheets + run / kRowRuns * kPitch * sizeof(Real) + run % kRowRuns * 16;
#pragma unroll
    for (int index = 0; index < Terms::kCount; ++index) {
      const Term term = Terms::at(index);
      Real sums[kRun] = {};
#pragma unroll
      for (int at = 0; at < kRun + kHalo; at += kRun) {
        const auto loaded = bit_cast<Pack<Real, kRun>>(
            shared_at<Bits<16>>(start + term.sheet * kSheetBytes + at * sizeof(Real)));
#pragma unroll
        for (int i = 0; i < kRun * kRun; ++i) {
          const int distance = at + i / kRun - i % kRun;
          if (distance % kLanes == 0) {
            Real& sum = sums[i % kRun];
            sum = term.columns.step(args.taps, distance / kLanes, loaded.element[i / kRun], sum);
          }
        }
      }
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        values[index][i] = rounded(sums[i], term.columns.rounds);
      }
    }
  }

  // Takes the values of one plane, and gives those of the result that this plane completes.
  DEVICE void filter_depth(bool filled, Waiting& waiting,
                           Real (&values)[Terms::kCount][kRun]) const {
#pragma unroll
    for (int index = 0; index < Terms::kCount; ++index) {
      const Pass pass = Terms::at(index).depth;
      auto& sums = waiting[index];
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const Real value = filled ? fill_of(i) : values[index][i];
#pragma unroll
        for (int place = Config::kDepthWindow - 1; place >= 0; --place) {
          sums[place][i] = pass.step(args.taps, place, value, place ? sums[place - 1][i] : 0);
        }
        values[index][i] = rounded(sums[Config::kDepthWindow - 1][i], pass.rounds);
      }
    }
  }

  static DEVICE Real rounded(Real sum, bool rounds = true) {
    return rounds ? to_real(Conversion<typename Config::Rounded>::of(sum)) : sum;
  }

  DEVICE Place result_of(Index plane, unsigned run, int i) const {
    const Index column = first_column + int(run % kRowRuns) * kRun + i;
    const Index row = first_row + int(run / kRowRuns);
    Place place = frame.in_result(stack, plane, row, column);
    place.site.wanted &= run < kRuns;
    return place;
  }

  DEVICE void finish(Index plane, int run, Real (&values)[Terms::kCount][kRun]) const {
    const Place place = result_of(plane, run, 0);
    Real total[kRun];
    combine(place.site, values, total);
    if constexpr (Config::kStoresRuns) {
      args.sink.write(place, total);
    } else {
      write_singly(plane, run, total);
    }
  }

  DEVICE void combine(Site site, Real (&values)[Terms::kCount][kRun], Real (&total)[kRun]) const {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const bool wanted = site.wanted && site.inner + i < frame.columns().length;
      total[i] = Config::Earlier::load_one(args.earlier,
                                           {site.sample, site.channel, site.inner + i, wanted});
    }
#pragma unroll
    for (int term = 0; term < Terms::kCount; ++term) {
      if constexpr (Config::kSquares) {
        square<Config::kParts>(values[term]);
      }
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const Real part = Config::kSquares ? rounded(values[term][i]) : values[term][i];
        total[i] = term == 0 && !Config::kContinues ? part : rounded(total[i]) + part;
      }
    }
    if constexpr (Config::kTakesRoot) {
#pragma unroll
      for (Real& each : total) {
        each = rounded(each);
      }
      take_root<Config::kParts>(total);
    }
  }

  // The lanes trade their elements, so that each store of the warp fills whole sectors.
  DEVICE void write_singly(Index plane, int run, const Real (&total)[kRun]) const {
    const int lane = ptx::lane_index();
    const int start = kRunsStart + (ptx::thread_index() - lane) * 16;
    Pack<Real, kRun> pack;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      pack.element[i] = total[i];
    }
    ptx::sync_warp();
    shared_at<Bits<16>>(start + lane * 16) = bit_cast<Bits<16>>(pack);
    ptx::sync_warp();
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const int element = i * 32 + lane;
      Real value[1] = {shared_at<Real>(start + element * sizeof(Real))};
      args.sink.write(result_of(plane, run - lane + element / kRun, element % kRun), value);
    }
  }

  const Index block = ptx::block_index();
  const Args<Config>& args;
  const Frame<Config>& frame;
  const Stack stack;
  const Index first_plane;
  const Index first_row;
  const Index first_column;
};

template <class Config>
DEVICE void run(const Args<Config>& args) {
  Tile<Config>(args).compute();
}
