// A weight's gradient on Hopper, in TF32, which holds the half types too. It takes any layout and
// padding, and applies `pre`. Tiles, boxes and lines are those of boxes.cuh.
//
// wgmma cannot transpose TF32. So the producers write the dense factor as [4 positions][channel],
// and the consumers fetch the shifted one into registers, where a tap may start anywhere. Each
// consumer multiplies kBlocks times 16 lines by kWidth dense channels.
//
// A slot has the places of its dense positions, then the two boxes.
#include "conv/operands.cuh"
#include "grad/boxes.cuh"
#include "grad/slots.cuh"
#include "ptx/wgmma.cuh"

template <class Config>
struct Args {
  Boxing<Config> boxing;
  Partials partials;
  Slots slots;
};

// What a warp loads at once: kRounds times 32 positions of kBatch chunks. kAcross lanes take
// neighbouring chunks. Channels past the end repeat the last ones.
template <int kRounds, int kBatch, int kAcross>
struct Load {
  static constexpr int kPositions = 32 * kRounds;

  static DEVICE int count(const Box& box) {
    return box.rounds.value * (box.chunks / kBatch);
  }

  // Calls `store` with each chunk and position. Only then does it need the slot.
  template <class Factor, class Store>
  static DEVICE void stage(const Factor& factor, const Box& box, const Corner& corner, int item,
                           const SlotCursor& cursor, Store store) {
    constexpr int kRun = Factor::kRun;
    constexpr int kAlong = 32 / kAcross;
    constexpr int kChunks = kBatch / kAcross;
    const auto [batch, stretch] = box.rounds.split(item);
    const int first_chunk = batch * kBatch + (kAcross > 1 ? ptx::lane_index() / kAlong : 0);
    const int along = ptx::lane_index() % kAlong;

    unsigned inside[kRounds];
    typename Factor::Raw raw[kRounds][kAcross][kChunks][4 / kRun];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      int in_box = stretch * kPositions + 32 * round + ptx::lane_index();
      const InputPlace place = box.locate(factor, corner, in_box);
      const Index sample = corner.sample + in_box;
      const bool exists = place.inside && sample < corner.sample_end;
      const Index own_offset = exists ? sample * factor.source.sample_stride + place.offset : 0;
      inside[round] = kAcross > 1 ? ptx::lanes_where(exists) >> along : exists;
#pragma unroll
      for (int pass = 0; pass < kAcross; ++pass) {
        const Index offset =
            kAcross > 1 ? ptx::shuffle(own_offset, pass * kAlong + along) : own_offset;
#pragma unroll
        for (int i = 0; i < 4 * kChunks; i += kRun) {
          const Index channel = corner.channel + 4 * (first_chunk + i / 4 * kAcross) + i % 4;
          raw[round][pass][i / 4][i % 4 / kRun] =
              factor.load(0, lesser(channel, corner.channel_end - kRun), {true, offset, 0});
        }
      }
    }
    cursor.wait_until_empty();
#pragma unroll
    for (int i = 0; i < kRounds * kBatch; ++i) {
      const int round = i / kBatch;
      const int pass = i % kBatch / kChunks;
      const InputPlace place = {bool(inside[round] >> pass * kAlong & 1), 0, 0};
      store(first_chunk + i % kChunks * kAcross,
            stretch * kPositions + 32 * round + pass * kAlong + along,
            rounded(factor, raw[round][pass][i % kChunks], place));
    }
  }

  template <class Factor>
  static DEVICE Chunk rounded(const Factor& factor,
                              const typename Factor::Raw (&raw)[4 / Factor::kRun],
                              const InputPlace& place) {
    Chunk chunk;
#pragma unroll
    for (int first = 0; first < 4; first += Factor::kRun) {
      float run[Factor::kRun];
      factor.finish(raw[first / Factor::kRun], 0, 0, place, run);
#pragma unroll
      for (int i = 0; i < Factor::kRun; ++i) {
        chunk.word[first + i] = tf32_operand(run[i]);
      }
    }
    return chunk;
  }
};

// In units of 16 bytes, from four dense positions to the next. It spreads them over the banks.
template <class Config>
constexpr int kQuadPitch = Config::kWidth + 1;

// Among 32 dense channels, the first of each chunk come first, then the second. Lanes that hold
// neighbouring chunks then write to different banks.
DEVICE constexpr int column_of(int chunk, int in_chunk) {
  return chunk / 8 * 32 + in_chunk * 8 + chunk % 8;
}

DEVICE constexpr int channel_of(int column) {
  return column / 32 * 32 + column % 8 * 4 + column % 32 / 8;
}

// The loads are dealt to the warps in turn, from box to box.
template <class Config>
DEVICE void produce(const Args<Config>& args, const WeightTile& tile, int warp) {
  using DenseLoad = typename Config::DenseLoad;
  using ShiftedLoad = typename Config::ShiftedLoad;
  constexpr int kWarps = 4 * Config::kProducers;
  const Boxing<Config>& boxing = args.boxing;
  const int dense_items = DenseLoad::count(boxing.dense_box);
  const int items = dense_items + ShiftedLoad::count(boxing.shifted_box);
  SlotCursor cursor(args.slots);
  int item = warp;
  for (Index box = tile.part; box < boxing.box_count; box += boxing.parts, item -= items) {
    const Corners corners = boxing.corners(tile, box);
    const int slot = cursor.offset();
    const auto store_dense = [&](int chunk, int position, const Chunk& values) {
      const int quad = slot + boxing.dense_box.start + position / 4 * 16 * kQuadPitch<Config>;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        shared_at<unsigned>(quad + 16 * column_of(chunk, i) + position % 4 * 4) = values.word[i];
      }
    };
    const auto store_shifted = [&](int chunk, int position, const Chunk& values) {
      const Box& own = boxing.shifted_box;
      shared_at<Chunk>(slot + own.start + chunk * own.chunk_pitch + 16 * position) = values;
    };
    for (; item < dense_items; item += kWarps) {
      DenseLoad::stage(boxing.dense, boxing.dense_box, corners.dense, item, cursor, store_dense);
    }
    for (; item < items; item += kWarps) {
      ShiftedLoad::stage(boxing.shifted, boxing.shifted_box, corners.shifted, item - dense_items,
                         cursor, store_shifted);
    }
    cursor.wait_until_empty();
    for (int k = 32 * warp + ptx::lane_index(); k < boxing.dense_box.positions; k += 32 * kWarps) {
      shared_at<int>(slot + 4 * (k / 16 * 16 + k % 4 * 4 + k / 4 % 4)) =
          slot + boxing.place_of(corners.dense, k, 1);
    }
    ptx::fence_async_proxy();
    cursor.pass_on(cursor.filled());
  }
}

// Two rows of four lanes share a line, and each lane has two of its channels.
template <class Config>
class LineSums {
 public:
  DEVICE LineSums(const Boxing<Config>& boxing, int warp)
      : boxing(boxing), first_line(warp * 4 * Config::kBlocks + ptx::lane_index() / 8) {
#pragma unroll
    for (int b = 0; b < Config::kBlocks; ++b) {
      lines[b] = boxing.line_start(first_line + 4 * b) + 4 * first_channel();
    }
  }

  DEVICE void multiply_box(int slot) {
    const unsigned dense = ptx::shared_address(slot + boxing.dense_box.start) / 16;
    pin();
    // A loop that could be skipped would make the products synchronous.
    int k = 0;
    do {
      const Bits<16> places = shared_at<Bits<16>>(slot + 4 * k + ptx::lane_index() % 4 * 16);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        multiply(places.word[2 * half], places.word[2 * half + 1],
                 dense + (k / 4 + 2 * half) * kQuadPitch<Config>);
      }
      k += 16;
    } while (k < boxing.dense_box.positions);
    ptx::wgmma_wait<0>();
    pin();
  }

  DEVICE void store(const WeightTile& tile, const Partials& partials) const {
    const Index end = lesser(tile.dense_channel + 4 * boxing.dense_box.chunks, partials.channels);
    const Index first = tile.dense_channel + channel_of(ptx::lane_index() % 4 * 2);
    float* filters = partials.filters(tile.part, tile.group) + first * partials.filter;
#pragma unroll
    for (int b = 0; b < Config::kBlocks; ++b) {
      const auto [exists, in_filter] = boxing.entry_of(tile, first_line + 4 * b, partials);
      float* target = filters + (in_filter + first_channel());
#pragma unroll
      for (int i = 0; i < Config::kWidth / 4; ++i) {
        const int channel = channel_of(i / 2 * 8 + i % 2);
        const float* own = &sums[b][i / 2 * 4 + i % 2];
        if (exists && first + channel < end) {
          *reinterpret_cast<Bits<8>*>(target + channel * partials.filter) =
              bit_cast<Bits<8>>(Pack<float, 2>{{own[0], own[2]}});
        }
      }
    }
  }

 private:
  DEVICE void pin() {
#pragma unroll
    for (auto& block : sums) {
      ptx::pin_registers(block);
    }
  }

  static DEVICE int first_channel() {
    return ptx::lane_index() / 4 % 2 * 2;
  }

  // Eight positions, for kAtOnce blocks at a time. Their terms are fetched while others multiply.
  DEVICE void multiply(int first_place, int second_place, unsigned dense) {
    constexpr int kAtOnce = Config::kAtOnce;
#pragma unroll
    for (int start = 0; start < Config::kBlocks; start += kAtOnce) {
      Bits<16> rows[kAtOnce];
#pragma unroll
      for (int b = 0; b < kAtOnce; ++b) {
        const int line = lines[start + b];
        const Bits<8> first = shared_at<Bits<8>>(lesser(line + first_place, boxing.zeros));
        const Bits<8> second = shared_at<Bits<8>>(lesser(line + second_place, boxing.zeros));
        rows[b] = {{first.word[0], first.word[1], second.word[0], second.word[1]}};
      }
      ptx::wgmma_fence();
#pragma unroll
      for (int b = 0; b < kAtOnce; ++b) {
        ptx::wgmma_held(sums[start + b], rows[b],
                        ptx::matrix_descriptor(dense, kQuadPitch<Config>));
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<greater(Config::kBlocks / kAtOnce - 1, 1)>();
    }
  }

  const Boxing<Config>& boxing;
  int first_line;
  int lines[Config::kBlocks];
  float sums[Config::kBlocks][Config::kWidth / 2] = {};
};

template <class Config>
DEVICE void consume(const Args<Config>& args, const WeightTile& tile, int warp) {
  LineSums<Config> sums(args.boxing, warp);
  SlotCursor cursor(args.slots);
  for (Index box = tile.part; box < args.boxing.box_count; box += args.boxing.parts) {
    cursor.wait_until_filled();
    sums.multiply_box(cursor.offset());
    cursor.pass_on(cursor.emptied());
  }
  sums.store(tile, args.partials);
}

template <class Config>
DEVICE void run(const Args<Config>& args) {
  constexpr int kProducerWarps = 4 * Config::kProducers;
  constexpr bool kTradesRegisters = Config::kConsumerRegisters > Config::kProducerRegisters;
  args.slots.set_up(kProducerWarps, Config::kThreads / 32 - kProducerWarps);
  if (ptx::thread_index() == 0) {
    shared_at<Chunk>(args.boxing.zeros) = {};
  }
  ptx::sync_block();
  const WeightTile tile = args.boxing.own_tile();
  if (Config::kStartsEarly && !ptx::take_turn()) {
    return;
  }
  const int warp = ptx::warp_index();
  if (warp < kProducerWarps) {
    if constexpr (kTradesRegisters) {
      ptx::shrink_registers<Config::kProducerRegisters>();
    }
    produce(args, tile, warp);
  } else {
    if constexpr (kTradesRegisters) {
      ptx::grow_registers<Config::kConsumerRegisters>();
    }
    consume(args, tile, warp - kProducerWarps);
  }
}
