// A depthwise weight's gradient on the plain arithmetic units, with the channels last.
//
// A thread keeps the sums of a window of kRowTaps x kColumnTaps taps for a run of channels, and
// walks down strips of kColumns columns. It reads each row of both factors once, straight from
// memory, and remembers the dense rows that later shifted rows still meet.
//
// A strip's rows and columns are as far apart as it takes for them to read the same inputs. A
// signal is folded into rows.
#include "grad/factors.cuh"
#include "ptx/wgmma.cuh"

template <class Config>
struct Args {
  typename Config::Dense dense;
  typename Config::Shifted shifted;
  ARG float* partials;  // As [part][tap][channel].
  // From a thread's index.
  Divisor runs;
  Numbering windows;
  ARG int parts;
  // From a strip's index.
  Divisor row_strips;  // Side by side in one plane.
  Divisor row_tiles;
  Divisor planes;
  Divisor row_spacing;
  Divisor column_spacing;
  ARG Index rows;
  ARG int strip_rows;
  ARG Index strips;
  ARG float*
      totals;  // For a bias: [part][channel], or [part][window][channel] of the shifted factor.
};

// Evenly spaced columns of one row. Those outside are zero.
template <class Factor, int kCount>
class Row {
 public:
  // A bit for each column that is inside.
  static DEVICE unsigned columns(const Factor& factor, Index first, Index step) {
    unsigned inside = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      Index x = first + i * step;
      inside |= unsigned(fold<kZeros>(x, factor.geometry.width.input_size)) << i;
    }
    return inside;
  }

  DEVICE void request(const Factor& factor, Index sample, Index channel, Point first, Index step,
                      unsigned wanted) {
    const Index column_stride = factor.geometry.width.input_stride;
    const InputPlace row = factor.locate({first.z, first.y, 0});
    const auto* start = factor.address(sample, channel, row.offset + first.x * column_stride);
    inside = row.inside ? wanted : 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const auto* address = i ? ptx::stepped(start, i, step * column_stride) : start;
      raw[i] = ptx::load_stream<sizeof(raw[i])>(address, ptx::has_bit(inside, i));
    }
  }

  DEVICE void take(const Factor& factor, float (&values)[kCount][Factor::kRun]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const bool kept = decltype(factor.pre)::kEmpty || inside >> i & 1;
      factor.finish(raw[i], 0, 0, {kept, 0, 0}, values[i]);
      // Or else each use would convert them again.
      ptx::pin_registers(values[i]);
    }
  }

 private:
  unsigned inside;
  typename Factor::Raw raw[kCount];
};

template <class Config>
struct Window {
  static constexpr int kRun = Config::Dense::kRun;
  static constexpr int kSpan = (Config::kColumns - 1) * Config::kColumnStride + Config::kColumnTaps;
  // A step reads one dense row and kLines shifted ones. A dense row lasts for kAges steps.
  static constexpr int kLines = lesser(Config::kRowStride, Config::kRowTaps);
  static constexpr int kAges = (Config::kRowTaps + Config::kRowStride - 1) / Config::kRowStride;

  using Sums = Pack<float, kRun>[Config::kRowTaps][Config::kColumnTaps];
  using Totals = Pack<float, kRun>;
  using Dense = float[Config::kColumns][kRun];
  using Shifted = float[kLines][kSpan][kRun];
};

// The rows of a strip for one step, which are on their way while the step before is computed.
template <class Config>
class Reader {
  using Shape = Window<Config>;
  using DenseRow = Row<typename Config::Dense, Config::kColumns>;
  using ShiftedRow = Row<typename Config::Shifted, Shape::kSpan>;
  static constexpr bool kFolded = Config::Dense::kRank == 1;

 public:
  int rows;

  DEVICE Reader(const Args<Config>& args, Index strip, Index channel, Point tap)
      : args(args), channel(channel), tap(tap) {
    const auto start = [](Index number, const Divisor& spacing, int length) {
      const auto [bunch, member] = spacing.split(number);
      return bunch * Index(spacing.value) * length + member;
    };
    const auto [tiles, across] = args.row_strips.split(strip);
    const auto [planes, row_tile] = args.row_tiles.split(tiles);
    const auto [own_sample, plane] = args.planes.split(planes);
    sample = own_sample;
    first = {plane, start(row_tile, args.row_spacing, args.strip_rows),
             start(across, args.column_spacing, Config::kColumns)};
    const Index left = args.rows - first.y + Index(args.row_spacing.value) - 1;
    rows = lesser(args.row_spacing.split(left).quotient, Index(args.strip_rows));
    find_columns(first);
    request(0);
  }

  // Returns a bit for each dense column that exists, and requests the next step's rows.
  DEVICE unsigned take(int step, typename Shape::Dense& dense, typename Shape::Shifted& shifted) {
    const unsigned existing = dense_columns;
    dense_row.take(args.dense, dense);
#pragma unroll
    for (int line = 0; line < Shape::kLines; ++line) {
      shifted_rows[line].take(args.shifted, shifted[line]);
    }
    request(step + 1);
    return existing;
  }

  // A bit for each column of a step's shifted line that counts for a bias.
  DEVICE unsigned counted_columns(int step, int line) const {
    const Geometry& geometry = args.shifted.geometry;
    const Index x = first.x + (kFolded ? (first.y + step) * Config::kColumns : 0);
    const Counted planes(geometry.depth, first.z, 1, tap.z, 1);
    const Counted lines(geometry.height, first.y, rows, tap.y, Config::kRowTaps);
    const Counted columns(geometry.width, x, Config::kColumns, tap.x, Config::kColumnTaps);
    const auto before = [](Index column) {
      return (1u << lesser(greater(column, Index(0)), Index(Shape::kSpan))) - 1;
    };
    const bool counts = (Config::Dense::kRank < 3 || planes.has(0)) &&
                        (kFolded || lines.has(step * Config::kRowStride + line));
    return counts ? before(columns.end) & ~before(columns.begin) : 0;
  }

 private:
  DEVICE void find_columns(Point at) {
    const Axis& width = args.shifted.geometry.width;
    dense_columns = DenseRow::columns(args.dense, at.x, args.column_spacing.value);
    shifted_columns = ShiftedRow::columns(args.shifted, reach(width, at.x, tap.x), width.dilation);
  }

  DEVICE void request(int step) {
    const Geometry& geometry = args.shifted.geometry;
    const Index spacing = args.column_spacing.value;
    Point at = {first.z, first.y + step * Index(args.row_spacing.value), first.x};
    if constexpr (kFolded) {
      at = {0, 0, at.x + at.y * spacing * Config::kColumns};
      find_columns(at);
    }
    dense_row.request(args.dense, sample, channel, at, spacing, step < rows ? dense_columns : 0);
#pragma unroll
    for (int line = 0; line < Shape::kLines; ++line) {
      shifted_rows[line].request(
          args.shifted, sample, channel, reach(geometry, at, {tap.z, tap.y + line, tap.x}),
          geometry.width.dilation, step < rows + Shape::kAges - 1 ? shifted_columns : 0);
    }
  }

  const Args<Config>& args;
  Index channel;
  Point tap;
  Index sample;
  Point first;
  unsigned dense_columns;
  unsigned shifted_columns;
  DenseRow dense_row;
  ShiftedRow shifted_rows[Shape::kLines];
};

// Of a dense row that was read `age` steps ago. Past the row's end it is zero, but that would not
// mask a NaN.
template <class Config>
DEVICE void add_row(const typename Window<Config>::Dense& dense, int age, unsigned columns,
                    const typename Window<Config>::Shifted& shifted,
                    typename Window<Config>::Sums& sums) {
#pragma unroll
  for (int p = 0; p < Config::kColumns; ++p) {
#pragma unroll
    for (int t = 0; t < Window<Config>::kLines * Config::kColumnTaps; ++t) {
      const int line = t / Config::kColumnTaps;
      const int row = age * Config::kRowStride + line;
      const int column = t % Config::kColumnTaps;
#pragma unroll
      for (int c = 0; c < Window<Config>::kRun; ++c) {
        if (row < Config::kRowTaps) {
          ptx::add_product_if(columns >> p & 1, dense[p][c],
                              shifted[line][p * Config::kColumnStride + column][c],
                              sums[row][column].element[c]);
        }
      }
    }
  }
}

// `counted` has a bit for each column.
template <int kCount, int kRun>
DEVICE void add_columns(const float (&row)[kCount][kRun], unsigned counted,
                        Pack<float, kRun>& totals) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
#pragma unroll
    for (int c = 0; c < kRun; ++c) {
      ptx::add_product_if(counted >> i & 1, row[i][c], 1, totals.element[c]);
    }
  }
}

template <class Config>
DEVICE void add_strip(Reader<Config> reader, typename Window<Config>::Sums& sums,
                      typename Window<Config>::Totals& totals) {
  using Shape = Window<Config>;
  struct {
    typename Shape::Dense values;
  } dense[Shape::kAges] = {};
#pragma unroll 1
  for (int step = 0; step < reader.rows + Shape::kAges - 1; ++step) {
#pragma unroll
    for (int age = Shape::kAges - 1; age > 0; --age) {
      dense[age] = dense[age - 1];
    }
    typename Shape::Shifted shifted;
    const unsigned columns = reader.take(step, dense[0].values, shifted);
    if constexpr (Config::kSumsDense) {
      add_columns(dense[0].values, ~0u, totals);
    }
#pragma unroll
    for (int line = 0; Config::kSumsShifted && line < Shape::kLines; ++line) {
      add_columns(shifted[line], reader.counted_columns(step, line), totals);
    }
#pragma unroll
    for (int age = 0; age < Shape::kAges; ++age) {
      if (unsigned(step - age) < unsigned(reader.rows)) {
        add_row<Config>(dense[age].values, age, columns, shifted, sums);
      }
    }
  }
}

template <class Config>
DEVICE void run(const Args<Config>& args) {
  constexpr int kRun = Window<Config>::kRun;
  auto [part, own_run] =
      args.runs.split(Index(ptx::block_index()) * Config::kThreads + ptx::thread_index());
  const Index part_and_window = part;
  const Point window = args.windows.template take<Config::Dense::kRank>(part);
  const Point tap = {window.z, window.y * Config::kRowTaps, window.x * Config::kColumnTaps};
  if (part >= args.parts) {
    return;
  }
  typename Window<Config>::Sums sums = {};
  typename Window<Config>::Totals totals = {};
#pragma unroll 1
  for (Index strip = part; strip < args.strips; strip += args.parts) {
    add_strip(Reader<Config>(args, strip, own_run * kRun, tap), sums, totals);
  }

  const Geometry& geometry = args.shifted.geometry;
  const Index runs = args.runs.value;
  const long long row = (1ll * part * geometry.depth.taps + tap.z) * geometry.height.taps + tap.y;
  using Run = Bits<kRun * sizeof(float)>;
  Run* first = reinterpret_cast<Run*>(args.partials) + (row * geometry.width.taps + tap.x) * runs;
#pragma unroll
  for (int y = 0; y < Config::kRowTaps; ++y) {
    Run* target = ptx::stepped(first + own_run, y, geometry.width.taps * runs);
#pragma unroll
    for (int x = 0; x < Config::kColumnTaps; ++x) {
      if (tap.y + y < geometry.height.taps && tap.x + x < geometry.width.taps) {
        *ptx::stepped(target, x, runs) = bit_cast<Run>(sums[y][x]);
      }
    }
  }
  // All windows read the same dense rows.
  if (Config::kSumsShifted || (Config::kSumsDense && tap.z + tap.y + tap.x == 0)) {
    const long long own_row = Config::kSumsDense ? part : part_and_window;
    reinterpret_cast<Run*>(args.totals)[own_row * runs + own_run] = bit_cast<Run>(totals);
  }
}
