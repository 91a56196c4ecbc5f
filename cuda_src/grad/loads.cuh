// How a producer warp of weight_staged.cu takes a piece of a box to shared memory, as TF32.
#pragma once

#include "conv/operands.cuh"
#include "grad/box_totals.cuh"

// The conversion instruction is the quicker, but takes the largest finite values to infinity.
enum Rounding { kNotAtAll, kByConversion, kCarefully };

// A piece is kRounds times 32 positions of kBatch chunks. kAcross lanes take neighbouring chunks.
// Unless all tiles are kWhole, channels past the end repeat the last ones.
template <int kRoundCount, int kChunkCount, int kLanesAcross, bool kWholeTiles, Rounding kHow>
struct LoadShape {
  static constexpr int kRounds = kRoundCount;
  static constexpr int kBatch = kChunkCount;
  static constexpr int kAcross = kLanesAcross;
  static constexpr bool kWhole = kWholeTiles;
  static constexpr Rounding kRounding = kHow;
};

// Each lane locates one position of a round, and the warp loads those in kAcross passes. Positions
// that do not exist are loaded from anywhere and overwritten, which is cheaper than masking all.
template <class Factor, class Shape, bool kDense>
class Load {
  static constexpr int kRun = Factor::kRun;
  static constexpr int kRounds = Shape::kRounds;
  static constexpr int kAcross = Shape::kAcross;
  static constexpr int kAlong = 32 / kAcross;
  static constexpr int kChunks = Shape::kBatch / kAcross;
  static constexpr bool kHoldsQuads = kDense && kAcross >= 4;

 public:
  static DEVICE int count(const Box& box) {
    return box.rounds.value * (box.chunks / Shape::kBatch);
  }

  // A bit for each round in which the lane's position counts for a bias. This is asked before the
  // load, whose values leave no registers for it.
  template <class Config>
  static DEVICE unsigned counted_rounds(const BoxTotals<Config>& totals, const Box& box,
                                        int piece) {
    const int first = box.rounds.split(piece).remainder * 32 * kRounds + ptx::lane_index();
    unsigned rounds = 0;
    if (totals.takes_box()) {
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        rounds |= unsigned(totals.counts(first + 32 * round)) << round;
      }
    }
    return rounds;
  }

  DEVICE Load(const Factor& factor, const Box& box, const Corner& corner, int piece)
      : factor(factor) {
    const auto [batch, stretch] = box.rounds.split(piece);
    first_chunk = batch * Shape::kBatch;
    first_position = stretch * 32 * kRounds;
    const Index channel = lesser(corner.channel + 4 * own_chunk(0), corner.channel_end - kRun);
    const int last = lesser(corner.channel_end - kRun - channel, Index(4 * Shape::kBatch));
    const auto* line = factor.address(0, channel, 0);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      int in_box = first_position + 32 * round + ptx::lane_index();
      const InputPlace place = box.locate(factor, corner, in_box);
      const Index sample = corner.sample + in_box;
      exists[round] = place.inside && sample < corner.sample_end;
      const Index offset = exists[round] ? sample * factor.source.sample_stride + place.offset : 0;
      // With a stride of its own, a lane takes one instruction for an address instead of three.
      const Index stride = exists[round] ? factor.source.channel_stride : 0;
#pragma unroll
      for (int pass = 0; pass < kAcross; ++pass) {
        const auto* start =
            ptx::stepped(line, 1, kAcross > 1 ? ptx::shuffle(offset, in_round(pass)) : offset);
#pragma unroll
        for (int i = 0; i < 4 * kChunks; i += kRun) {
          const int wanted = i / 4 * 4 * kAcross + i % 4;
          const int taken = Shape::kWhole ? wanted : lesser(wanted, last);
          raw[round][pass][i / 4][i % 4 / kRun] = ptx::load_stream<sizeof(typename Factor::Raw)>(
              kRun > 1 ? start + taken : ptx::stepped(start, taken, stride));
        }
      }
    }
  }

  // As [chunk][position].
  DEVICE void store_chunks(int start, int chunk_pitch) const {
    const auto store = [&](int chunk, int position, const Chunk& values) {
      shared_at<Chunk>(start + chunk * chunk_pitch + 16 * position) = values;
    };
    store_each(store);
    store_zeros(store);
  }

  // As [position / 32][channel][position % 32], swizzled.
  template <int kWidth>
  DEVICE void store_rows(int start) const {
    const auto store = [&](int chunk, int position, const Chunk& values) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        shared_at<unsigned>(start + row_offset<kWidth>(chunk, i, position)) = values.word[i];
      }
    };
    if constexpr (kHoldsQuads) {
      store_quads<kWidth>(start);
    } else {
      store_each(store);
    }
    store_zeros(store);
  }

  template <class Config>
  DEVICE void add_to(const BoxTotals<Config>& totals, int row, unsigned rounds = ~0u) const {
    unsigned counted[kRounds];
    unsigned any = 0;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      counted[round] = ptx::lanes_where(exists[round] && rounds >> round & 1);
      any |= counted[round];
    }
    if (!any) {
      return;
    }
    Real terms[kChunks][4] = {};
#pragma unroll
    for (int i = 0; i < kRounds * kAcross; ++i) {
      const int round = i / kAcross;
      const bool is_term =
          counted[round] >> in_round(0) >> (in_round(i % kAcross) - in_round(0)) & 1;
#pragma unroll
      for (int first = 0; first < 4 * kChunks; first += kRun) {
        float run[kRun];
        factor.finish(raw[round][i % kAcross][first / 4][first % 4 / kRun], 0, 0, {is_term, 0, 0},
                      run);
#pragma unroll
        for (int c = first; c < first + kRun; ++c) {
          terms[c / 4][c % 4] += run[c - first];
        }
      }
    }
    totals.template add<kAlong, kAcross>(row, own_chunk(0), terms);
  }

 private:
  static DEVICE int in_round(int pass) {
    const int along = ptx::lane_index() % kAlong;
    return kHoldsQuads ? (pass / 4 * kAlong + along) * 4 + pass % 4 : pass * kAlong + along;
  }

  DEVICE int own_chunk(int index) const {
    return first_chunk + index * kAcross + (kAcross > 1 ? ptx::lane_index() / kAlong : 0);
  }

  // With an even batch, the swizzle does not depend on `first_chunk`, which saves arithmetic.
  template <int kWidth>
  DEVICE int row_offset(int chunk, int in_chunk, int position) const {
    const int skipped = Shape::kBatch % 2 == 0 ? first_chunk : 0;
    const int row = 4 * (chunk - skipped) + in_chunk;
    const int in_piece = position - first_position;
    return 4 * first_position * kWidth + 512 * skipped + 128 * (in_piece / 32u * kWidth + row) +
           (in_piece % 32u * 4 ^ row % 8u * 16);
  }

  DEVICE Chunk rounded(int round, int pass, int index) const {
    Chunk chunk;
#pragma unroll
    for (int first = 0; first < 4; first += kRun) {
      float run[kRun];
      factor.finish(raw[round][pass][index][first / kRun], 0, 0, {true, 0, 0}, run);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        chunk.word[first + i] = Shape::kRounding == kByConversion ? ptx::float_to_tf32(run[i])
                                : Shape::kRounding == kCarefully  ? tf32_operand(run[i])
                                                                  : bit_cast<unsigned>(run[i]);
      }
    }
    return chunk;
  }

  template <class Store>
  DEVICE void store_each(Store store) const {
#pragma unroll
    for (int i = 0; i < kRounds * Shape::kBatch; ++i) {
      const int round = i / Shape::kBatch;
      const int pass = i % Shape::kBatch / kChunks;
      store(own_chunk(i % kChunks), first_position + 32 * round + in_round(pass),
            rounded(round, pass, i % kChunks));
    }
  }

  template <int kWidth>
  DEVICE void store_quads(int start) const {
#pragma unroll
    for (int i = 0; i < kRounds * Shape::kBatch / 4; ++i) {
      const int round = i / (Shape::kBatch / 4);
      const int pass = i % (Shape::kBatch / 4) / kChunks * 4;
      const int index = i % kChunks;
      const Chunk quad[4] = {rounded(round, pass, index), rounded(round, pass + 1, index),
                             rounded(round, pass + 2, index), rounded(round, pass + 3, index)};
      const int position = first_position + 32 * round + in_round(pass);
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        shared_at<Chunk>(start + row_offset<kWidth>(own_chunk(index), c, position)) = {
            {quad[0].word[c], quad[1].word[c], quad[2].word[c], quad[3].word[c]}};
      }
    }
  }

  template <class Store>
  DEVICE void store_zeros(Store store) const {
    if constexpr (kAcross > 1) {
      ptx::sync_warp();
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (!exists[round]) {
#pragma unroll
        for (int chunk = 0; chunk < Shape::kBatch; ++chunk) {
          store(first_chunk + chunk, first_position + 32 * round + ptx::lane_index(), {});
        }
      }
    }
  }

  const Factor& factor;
  int first_chunk;
  int first_position;
  bool exists[kRounds];
  typename Factor::Raw raw[kRounds][kAcross][kChunks][4 / kRun];
};
