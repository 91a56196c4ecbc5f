// A weight's gradient on Hopper, in TF32, which holds the half types too. It takes any layout and
// padding, and applies `pre`. Tiles, boxes and lines are those of boxes.cuh.
//
// wgmma cannot transpose TF32. So the producers write the dense factor in rows of 32 positions,
// and the consumers fetch the shifted one into registers, where a tap may start anywhere. Each
// consumer multiplies kBlocks times 16 lines by kWidth dense channels.
//
// A slot has the two boxes, and then the places of the dense positions.
#include "grad/loads.cuh"
#include "grad/slots.cuh"
#include "ptx/wgmma.cuh"

template <class Config>
struct Args {
  Boxing<Config> boxing;
  Partials partials;
  Slots slots;
  ARG int places;
};

// The loads are dealt to the warps in turn, from box to box. Each warp has a row of totals, which
// follow the zeros in shared memory.
template <class Config>
DEVICE void produce(const Args<Config>& args, const WeightTile& tile, int warp) {
  using DenseLoad = Load<typename Config::Dense, typename Config::DenseLoad, true>;
  using ShiftedLoad = Load<typename Config::Shifted, typename Config::ShiftedLoad, false>;
  constexpr int kWarps = 4 * Config::kProducers;
  const Boxing<Config>& boxing = args.boxing;
  const int dense_items = DenseLoad::count(boxing.dense_box);
  const int items = dense_items + ShiftedLoad::count(boxing.shifted_box);
  SlotCursor cursor(args.slots);
  BoxTotals<Config> totals(boxing, tile, boxing.zeros + sizeof(Chunk));
  if constexpr (kSumsForBias<Config>) {
    totals.clear(warp);
  }
  int item = warp;
  for (Index box = tile.part; box < boxing.box_count; box += boxing.parts, item -= items) {
    const Corners corners = boxing.corners(tile, box);
    const int slot = cursor.offset();
    totals.start_box(corners.dense.point);
    for (; item < dense_items; item += kWarps) {
      const DenseLoad load(boxing.dense, boxing.dense_box, corners.dense, item);
      cursor.wait_until_empty();
      load.template store_rows<Config::kWidth>(slot);
      if (Config::kSumsDense && totals.takes_box()) {
        load.add_to(totals, warp);
      }
    }
    for (; item < items; item += kWarps) {
      const unsigned rounds =
          Config::kSumsShifted
              ? ShiftedLoad::counted_rounds(totals, boxing.shifted_box, item - dense_items)
              : 0;
      const ShiftedLoad load(boxing.shifted, boxing.shifted_box, corners.shifted,
                             item - dense_items);
      cursor.wait_until_empty();
      load.store_chunks(slot + boxing.shifted_box.start, boxing.shifted_box.chunk_pitch);
      if constexpr (Config::kSumsShifted) {
        load.add_to(totals, warp, rounds);
      }
    }
    cursor.wait_until_empty();
    const auto write_place = [&](int k) {
      shared_at<int>(slot + args.places + 4 * (k / 16 * 16 + k % 4 * 4 + k / 4 % 4)) =
          slot + boxing.place_of(corners.dense, k, 1);
    };
    const int first = 32 * warp + ptx::lane_index();
    if constexpr (kSumsForBias<Config>) {
      // The totals leave no registers for unrolling.
#pragma unroll 1
      for (int k = first; k < boxing.dense_box.positions; k += 32 * kWarps) {
        write_place(k);
      }
    } else {
      for (int k = first; k < boxing.dense_box.positions; k += 32 * kWarps) {
        write_place(k);
      }
    }
    ptx::fence_async_proxy();
    cursor.pass_on(cursor.filled());
  }
  if constexpr (kSumsForBias<Config>) {
    totals.store(warp, kWarps, args.partials);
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

  DEVICE void multiply_box(int slot, int list) {
    const unsigned dense = ptx::shared_address(slot) / 16;
    pin();
    // A loop that could be skipped would make the products synchronous.
    int k = 0;
    do {
      const Bits<16> places = shared_at<Bits<16>>(slot + list + 4 * k + ptx::lane_index() % 4 * 16);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        multiply(places.word[2 * half], places.word[2 * half + 1],
                 dense + k / 32u * 8 * Config::kWidth + k % 32u / 4 + 2 * half);
      }
      k += 16;
    } while (k < boxing.dense_box.positions);
    ptx::wgmma_wait<0>();
    pin();
  }

  DEVICE void store(const WeightTile& tile, const Partials& partials) const {
    const Index end = lesser(tile.dense_channel + 4 * boxing.dense_box.chunks, partials.channels);
    const Index first = tile.dense_channel + ptx::lane_index() % 4 * 2;
    float* filters = partials.filters(tile.part, tile.group) + 1ll * first * partials.filter;
#pragma unroll
    for (int b = 0; b < Config::kBlocks; ++b) {
      const auto [exists, in_filter] = boxing.entry_of(tile, first_line + 4 * b, partials);
      const Index room = exists ? end - first : 0;
      float* target = filters + (in_filter + first_channel());
#pragma unroll
      for (int i = 0; i < Config::kWidth / 4; ++i) {
        const int channel = i / 2 * 8 + i % 2;
        const float* own = &sums[b][i / 2 * 4 + i % 2];
        ptx::store_to_keep_if(channel < room, ptx::stepped(target, channel, partials.filter),
                              bit_cast<Bits<8>>(Pack<float, 2>{{own[0], own[2]}}));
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
        ptx::wgmma_held(sums[start + b], rows[b], ptx::swizzled_descriptor<128>(dense));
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
    sums.multiply_box(cursor.offset(), args.places);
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
