// A correlation of any rank. A block computes a tile of one plane, window by window.
//
// With kFolded only the columns are filtered, and the tile's rows are successive parts of one row.
#include "filter/bands.cuh"
#include "filter/correlation.cuh"
#include "filter/patches.cuh"

template <class Config>
struct Args {
  Correlation<Config> correlation;
  Sink<Config> sink;
  ARG Index stack_taps;  // Along the leading axes, if kShiftsStacks.
};

// Of a tile in the result, or of a window in the weights.
struct Corner {
  Index plane;
  Index row;
  Index column;
};

template <class Config, class Core>
class Tile {
  using Shared = Box<Config>;
  using Entry = typename Core::Entry;
  static constexpr int kWarps = Config::kThreads / 32;
  static constexpr int kRowStep = Config::kFolded ? 0 : 1;
  static constexpr int kFold = Config::kFolded ? Config::kTileColumns : 0;
  static constexpr int kRounds = (Shared::kColumns + 31) / 32;
  static constexpr int kWarpRows = (Shared::kRows + kWarps - 1) / kWarps;
  // So many rows of a warp are on their way at once.
  static constexpr int kMostBatch =
      greater<int>(1, 192 / kRounds / greater<int>(4, sizeof(typename Config::Input)));
  static constexpr int kBatches = (kWarpRows + kMostBatch - 1) / kMostBatch;
  static constexpr int kBatch = (kWarpRows + kBatches - 1) / kBatches;

 public:
  DEVICE explicit Tile(const Args<Config>& args)
      : args(args),
        frame(args.correlation.frame),
        stack(frame.stack(block)),
        corner{frame.depth().part(block),
               frame.rows().part(block) * (Config::kFolded ? 1 : Config::kTileRows),
               frame.columns().part(block) * (Config::kFolded ? Config::kTileRows : 1) *
                   Config::kTileColumns} {}

  DEVICE void compute() const {
    Core core;
    for (Index taps = 0; taps < (Config::kShiftsStacks ? args.stack_taps : 1); ++taps) {
      Origin origin = {stack, true};
      if constexpr (Config::kShiftsStacks) {
        origin.inside = frame.shift(origin.stack, block, taps);
      }
      multiply_windows(origin, core);
    }
    core.put_sums();
    ptx::sync_block();
    if (!write_sums<true>()) {
      write_sums<false>();
    }
  }

 private:
  struct Origin {
    Stack stack;
    bool inside;
  };

  DEVICE void multiply_windows(const Origin& origin, Core& core) const {
    Corner window;
    for (window.plane = 0; window.plane < frame.depth().taps; ++window.plane) {
      for (window.row = 0; window.row < frame.rows().taps; window.row += Config::kWindowRows) {
        for (window.column = 0; window.column < frame.columns().taps;
             window.column += Config::kWindowColumns) {
          stage(origin, window);
          ptx::sync_block();
          core.multiply(lesser<Index>(Config::kWindowRows, frame.rows().taps - window.row));
          ptx::sync_block();
        }
      }
    }
  }

  // Threads past the box's end repeat its last row or column, and so no load has a condition.
  DEVICE void stage(const Origin& origin, const Corner& window) const {
    const Index plane =
        origin.inside ? frame.source(frame.depth(), corner.plane + window.plane) : kFilled;
    const auto column_of = [](int round) {
      return lesser(round * 32 + ptx::lane_index(), Shared::kColumns - 1);
    };
    const auto source_of = [&](int row, int round) {
      return frame.source(frame.columns(),
                          corner.column + window.column + row * kFold + column_of(round));
    };
    Index unfolded[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      unfolded[round] = source_of(0, round);
    }
#pragma unroll 1
    for (int done = 0; done < kWarpRows; done += kBatch) {
      const auto row_of = [&](int b) {
        return lesser((done + b) * kWarps + ptx::thread_index() / 32, Shared::kRows - 1);
      };
      Site sites[kBatch][kRounds];
      typename Config::Input loaded[kBatch][kRounds];
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const Index row =
            frame.source(frame.rows(), corner.row + window.row + row_of(b) * kRowStep);
#pragma unroll
        for (int round = 0; round < kRounds; ++round) {
          const Index column = Config::kFolded ? source_of(row_of(b), round) : unfolded[round];
          const Place place = frame.in_value(origin.stack, plane, row, column);
          loaded[b][round] = args.correlation.x.load({place.offset, {}});
          sites[b][round] = place.site;
        }
      }
      if (done == 0) {
        stage_weights(origin, window);  // While the loads are on their way.
      }
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
#pragma unroll
        for (int round = 0; round < kRounds; ++round) {
          const auto value = args.correlation.x.finish(loaded[b][round], sites[b][round]);
#pragma unroll
          for (int part = 0; part < Config::kInputParts; ++part) {
            shared_at<Real>(Shared::value_at(part, row_of(b), column_of(round))) = value.part[part];
          }
        }
      }
    }
  }

  DEVICE void stage_weights(const Origin& origin, const Corner& window) const {
    constexpr int kEntries = Config::kWindowRows * Config::kTablePitch;
    const Index plane = origin.stack.weights + window.plane * frame.depth().tap_stride;
#pragma unroll 4
    for (int index = ptx::thread_index(); index < kEntries; index += Config::kThreads) {
      const int row = index / Config::kTablePitch;
      const int place = index % Config::kTablePitch;
      const int tap = place - Core::kLeadingZeros;
      const bool exists = tap >= 0 && tap < Config::kWindowColumns &&
                          window.column + tap < frame.columns().taps &&
                          window.row + row < frame.rows().taps;
      const Index offset = plane + (window.row + row) * frame.rows().tap_stride +
                           (window.column + tap) * frame.columns().tap_stride;
      const auto weight = args.correlation.weights.read_or_zero(offset, exists);
#pragma unroll
      for (int table = 0; table < Shared::kTables; ++table) {
        shared_at<Entry>(Shared::template entry_at<Entry>(table, row, place)) =
            Core::entry_of(table < 2 ? weight.part[table] : -weight.part[table - 1]);
      }
    }
  }

  // Writes the thread's finite sums, and returns whether those were all. Or else writes the others.
  template <bool kFinite>
  DEVICE bool write_sums() const {
    constexpr int kStep = Config::kThreads / Config::kTileColumns;
    constexpr int kUnrolled = kFinite ? 8 : 1;
    const int own_column = ptx::thread_index() % Config::kTileColumns;
    bool all = true;
#pragma unroll kUnrolled
    for (int done = 0; done < Config::kTileRows; done += kStep) {
      const int own_row = done + ptx::thread_index() / Config::kTileColumns;
      const Index row = corner.row + own_row * kRowStep;
      const Index column = corner.column + own_row * kFold + own_column;
      Number<Shared::kSumParts> sum;
#pragma unroll
      for (int part = 0; part < Shared::kSumParts; ++part) {
        sum.part[part] = shared_at<Real>(Shared::sum_at(part, own_row, own_column));
      }
      Place place = frame.in_result(stack, corner.plane, row, column);
      all &= is_finite(sum);
      place.site.wanted &= is_finite(sum) == kFinite;
      if constexpr (kFinite) {
        args.sink.write(place, sum);
      } else if (place.site.wanted) {
        args.sink.write(place, args.correlation.sum(block, corner.plane, row, column));
      }
    }
    return all;
  }

  const Index block = ptx::block_index();
  const Args<Config>& args;
  const Frame<Config>& frame;
  const Stack stack;
  const Corner corner;
};

template <class Config>
DEVICE void run(const Args<Config>& args) {
  if constexpr (Config::kTensorCores) {
    Tile<Config, Bands<Config>>(args).compute();
  } else {
    Tile<Config, Patches<Config>>(args).compute();
  }
}
