// A weight's gradient on tensor cores.
//
// Tiles, boxes and lines are those of boxes.cuh. Blocks that share a multiprocessor cover each
// other's staging.
//
// A warp multiplies kRowUnits times eight dense chunks by kLineUnits times eight lines. Where the
// tile is too small to give every warp its own sums, several take the box's positions in turn, and
// count as parts.
#include "grad/staging.cuh"
#include "ptx/mma.cuh"

template <class Config>
struct Args {
  Boxing<Config> boxing;
  Partials partials;
  // From a warp's index.
  Divisor line_warps;
  Divisor row_warps;
  ARG int turns;
  ARG int boxes_per_flush;
  ARG int totals;  // Their start in shared memory.
};

// Shared memory starts with the place of each dense position, in the order that lanes read them.
template <class Config>
DEVICE void stage_boxes(const Boxing<Config>& boxing, const WeightTile& tile, Index box,
                        BoxTotals<Config>& totals) {
  const auto [dense, shifted] = boxing.corners(tile, box);
  totals.start_box(dense.point);
  // The factors are dealt from opposite ends, which evens out the warps' shares.
  const int warp = ptx::warp_index();
  stage_box<Config, Side::kWeight, Config::kDenseBatch, Config::kSumsDense>(
      boxing.dense, boxing.dense_box, dense, warp, totals);
  stage_box<Config, Side::kInput, Config::kShiftedBatch, Config::kSumsShifted>(
      boxing.shifted, boxing.shifted_box, shifted, Config::kThreads / 32 - 1 - warp, totals);
  for (int k = ptx::thread_index(); k < boxing.dense_box.positions; k += Config::kThreads) {
    shared_at<int>(4 * (k / 8 * 8 + k % 4 * 2 + k / 4 % 2)) =
        boxing.place_of(dense, k, Config::Operands::kChannels / 4);
  }
}

template <class Config>
class WarpSums {
  static constexpr int kRows = Config::kRowUnits;
  static constexpr int kLines = Config::kLineUnits;

 public:
  DEVICE explicit WarpSums(const Args<Config>& args) : args(args), boxing(args.boxing) {
    const auto [rest, line_warp] = args.line_warps.split(ptx::warp_index());
    const auto [own_turn, row_warp] = args.row_warps.split(rest);
    turn = own_turn;
    first_chunk = row_warp * kRows * 8 + ptx::lane_index() / 4;
    first_line = line_warp * kLines * 8;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const int chunk = lesser(first_chunk + 8 * r, boxing.dense_box.chunks - 1);
      rows[r] = boxing.dense_box.start + chunk * boxing.dense_box.chunk_pitch +
                ptx::lane_index() % 4 * int(sizeof(Chunk));
    }
#pragma unroll
    for (int l = 0; l < kLines; ++l) {
      lines[l] = boxing.line_start(first_line + 8 * l + ptx::lane_index() / 4);
    }
  }

  DEVICE void multiply_box() {
#pragma unroll 2
    for (int k = 8 * turn; k < boxing.dense_box.positions; k += 8 * args.turns) {
      const Bits<8> places = shared_at<Bits<8>>(4 * k + ptx::lane_index() % 4 * 8);
      multiply<Config::Operands::kFormat>(k, places, 0);
      if constexpr (Config::Operands::kLimbs == 2) {
        multiply<Format::kBfloat>(k, places, 1);
      }
    }
  }

  // Tensor cores truncate as they accumulate, so long sums move out to the partials every so often.
  DEVICE void flush(const WeightTile& tile, bool first) {
    const Partials& partials = args.partials;
    float* filters = partials.filters(tile.part * args.turns + turn, tile.group);
#pragma unroll
    for (int column = 0; column < 2 * kLines; ++column) {
      const int line = first_line + column / 2 * 8 + ptx::lane_index() % 4 * 2 + column % 2;
      const auto [exists, in_filter] = boxing.entry_of(tile, line, partials);
#pragma unroll
      for (int row = 0; row < 4 * kRows; ++row) {
        const int own_chunk = first_chunk + row / 4 * 8;
        const Index channel = tile.dense_channel + 4 * own_chunk + row % 4;
        const bool wanted =
            exists && own_chunk < boxing.dense_box.chunks && channel < partials.channels;
        float* target = filters + (1ll * channel * partials.filter + in_filter);
        auto total = bit_cast<Pack<float, 4>>(ptx::load_stream<16>(target, wanted && !first));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float& sum = sums[row / 2][column / 2 * 4 + i][row % 2 * 2 + column % 2];
          total.element[i] += sum;
          sum = 0;
        }
        ptx::store_if(wanted, target, bit_cast<Chunk>(total));
      }
    }
  }

 private:
  // A lane reads whole chunks, and deals their channels out to different products.
  template <Format kFormat>
  DEVICE void multiply(int k, const Bits<8>& places, int limb) {
    Chunk dense[kRows][2];
    Chunk shifted[kLines][2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        dense[r][half] = shared_at<Chunk>(rows[r] + (k + 4 * half) * int(sizeof(Chunk)) +
                                          limb * boxing.dense_box.limb_pitch);
      }
#pragma unroll
      for (int l = 0; l < kLines; ++l) {
        shifted[l][half] =
            shared_at<Chunk>(lesser(lines[l] + int(places.word[half]), boxing.zeros) +
                             limb * boxing.shifted_box.limb_pitch);
      }
    }
#pragma unroll
    for (int pair = 0; pair < 2 * kRows; ++pair) {
      const Chunk(&own)[2] = dense[pair / 2];
      const int i = pair % 2 * 2;
      const Chunk operand = {
          {own[0].word[i], own[0].word[i + 1], own[1].word[i], own[1].word[i + 1]}};
#pragma unroll
      for (int n = 0; n < 4 * kLines; ++n) {
        ptx::mma<kFormat>(sums[pair][n], operand, shifted[n / 4][0].word[n % 4],
                          shifted[n / 4][1].word[n % 4]);
      }
    }
  }

  const Args<Config>& args;
  const Boxing<Config>& boxing;
  int turn;
  int first_chunk;
  int first_line;
  int rows[kRows];  // Byte offsets of the lane's chunks.
  int lines[kLines];
  float sums[2 * kRows][4 * kLines][4] = {};
};

template <class Config>
DEVICE void run(const Args<Config>& args) {
  const Boxing<Config>& boxing = args.boxing;
  const WeightTile tile = boxing.own_tile();
  if (ptx::thread_index() < Config::Operands::kLimbs) {
    shared_at<Chunk>(boxing.zeros + ptx::thread_index() * boxing.shifted_box.limb_pitch) = {};
  }
  BoxTotals<Config> totals(boxing, tile, args.totals);
  const int rows = (Config::kSumsDense ? boxing.dense_box : boxing.shifted_box).rounds.value;
  if constexpr (kSumsForBias<Config>) {
#pragma unroll 1
    for (int row = ptx::warp_index(); row < rows; row += Config::kThreads / 32) {
      totals.clear(row);
    }
    ptx::sync_block();
  }
  WarpSums<Config> sums(args);
  for (Index box = tile.part; box < boxing.box_count;) {
    const bool first = box == tile.part;
    for (int i = 0; i < args.boxes_per_flush && box < boxing.box_count; ++i, box += boxing.parts) {
      stage_boxes(boxing, tile, box, totals);
      ptx::sync_block();
      sums.multiply_box();
      ptx::sync_block();
    }
    sums.flush(tile, first);
  }
  if constexpr (kSumsForBias<Config>) {
#pragma unroll 1
    for (int row = ptx::warp_index(); row < rows; row += Config::kThreads / 32) {
      totals.store(row, rows, args.partials);
    }
  }
}
