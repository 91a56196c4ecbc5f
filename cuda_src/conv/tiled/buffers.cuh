// The epilogue for results with the channels last: the tensor copy engine moves whole lines.
//
// A warpgroup finishes its sums where they are, a pass of positions at a time, and leaves them in
// one of its buffers. The engine stores that while the next pass is finished, or the next tile is
// multiplied. Operands of the result's size, such as a residual, arrive in the same buffer some
// passes ahead, and the result takes the place of the first.
#pragma once

#include "conv/tiled/copy.cuh"
#include "conv/tiled/measure.cuh"
#include "ptx/mma.cuh"

[[maybe_unused]] constexpr int kOperandBytes = 8192;

// Stands for the `Tensor` of such an operand. The site's inner index is a place in shared memory.
template <class T, int kOperand>
struct Buffered {
  template <class Value>
  static DEVICE void load(const View&, Site site, Value (&run)[1]) {
    run[0] = convert<Value>(shared_at<T>(site.inner + site.ahead + kOperand * kOperandBytes));
  }
};

DEVICE unsigned pair_of(Half, float first, float second) {
  return ptx::half_pair(first, second);
}

DEVICE unsigned pair_of(Bfloat, float first, float second) {
  return ptx::bfloat_pair(first, second);
}

template <class Config>
class BufferedEpilogue {
  using Output = typename Config::Output;
  using Element = typename Output::Element;
  static constexpr int kOperands = Config::EpilogueSettings::kOperands;
  static constexpr bool kHasOperand = kOperands > 0;
  static constexpr bool kSums = Config::kSums;
  static constexpr bool kHasLongSteps = Config::EpilogueSettings::kHasLongSteps;

  // A buffer is [operand][sheet][position][128 bytes of channels], swizzled.
  static constexpr int kBufferBytes = greater(kOperands, 1) * kOperandBytes;
  static constexpr int kRowBytes = 128;
  static constexpr int kRowChannels = kRowBytes / sizeof(Element);
  static constexpr int kSheets = kBlockChannels / kRowChannels;
  static constexpr int kSheetBytes = kOperandBytes / kSheets;
  static constexpr int kPositions = kSheetBytes / kRowBytes;
  static constexpr int kValues = kPositions / 2;

  // Of a thread's two channels.
  struct Totals {
    Real sums[2];
    Real products[2];
  };

 public:
  static DEVICE void set_up(const Args<Config>& args) {
    if (!kHasPhases<Config> && ptx::thread_index() == 32) {
      ptx::prefetch_map(args.maps.result);
    }
    if (kHasOperand && ptx::thread_index() < 2 * kMostBuffers) {
      ptx::barrier_init(operand_barrier(ptx::thread_index()), 1);
    }
  }

  DEVICE BufferedEpilogue(const Args<Config>& args, int warpgroup)
      : args(args), warpgroup(warpgroup), warp(ptx::warp_index() % 4) {}

  // A warp without channels of its own still meets the others.
  DEVICE bool skips(const WarpShare& share) const {
    return first_channel_of(share) >= share.channel_end;
  }

  // Before the products. Only the buffer of the previous pass may still be in use.
  DEVICE void expect(int tile_index, const Seat& seat) {
    if constexpr (kHasOperand) {
      const Tile tile = tile_at(args, tile_index);
      const WarpShare share = share_of(args, tile, seat);
      if (is_requester() && !skips(share)) {
        for (int pass = 0; pass < lesser(passes(), args.shared.buffers - 1); ++pass) {
          request_operands(tile, share, pass);
        }
      }
    }
  }

  DEVICE void store(const Tile& tile, const WarpShare& share, const Sums<Config>& sums) {
    Totals totals = {};
#pragma unroll 1
    for (int pass = 0; pass < passes(); ++pass) {
      const int buffer = offset_of(present);
      if constexpr (kHasOperand) {
        ptx::barrier_wait(barrier_of(present), lap);
      }
      finish_pass(tile, share, sums, pass, buffer, totals);
      ptx::fence_async_proxy();
      if (is_storer()) {
        wait_for_next_buffer();
      }
      ptx::sync_warpgroup(warpgroup);
      send(tile, share, pass, buffer);
      if (is_storer()) {
        ptx::commit_stores();
      }
      const int later = pass + args.shared.buffers - 1;
      if (kHasOperand && is_requester() && later < passes()) {
        request_operands(tile, share, later);
      }
      present = after(present);
      lap ^= present == 0;
    }
    if constexpr (kSums) {
      post_totals(tile, share, totals);
    }
  }

  DEVICE void end() const {
    if (is_storer()) {
      ptx::wait_for_own_stores();
    }
  }

 private:
  // With all buffers and no operand to fill them, two stores go on beside the next tile's work.
  DEVICE void wait_for_next_buffer() const {
    if (!kHasOperand && args.shared.buffers == kMostBuffers) {
      ptx::wait_for_own_stores<kMostBuffers - 2>();
    } else {
      ptx::wait_for_own_stores();
    }
  }

  // Registers cannot be indexed. Long steps work on a copy, so that their code stands only once.
  DEVICE void finish_pass(const Tile& tile, const WarpShare& share, const Sums<Config>& sums,
                          int pass, int buffer, Totals& totals) const {
    float values[kValues][1];
#pragma unroll
    for (int known_pass = 0; known_pass < Config::kWidth / kPositions; ++known_pass) {
      if (pass == known_pass || (kHasLongSteps && known_pass == 0)) {
#pragma unroll
        for (int i = 0; i < kValues; ++i) {
          values[i][0] = sums[known_pass * kValues + i];
        }
        if constexpr (!kHasLongSteps) {
          finish(tile, share, values, pass, buffer, totals);
        }
      }
    }
    if constexpr (kHasLongSteps) {
      finish(tile, share, values, pass, buffer, totals);
    }
  }

  DEVICE void finish(const Tile& tile, const WarpShare& share, float (&values)[kValues][1],
                     int pass, int buffer, Totals& totals) const {
    // Sum i is at row 8 (i / 4) + 2 (lane % 4) + i % 2, and the swizzle repeats after 8 rows.
    const auto site = [&](int i) {
      const int half = i / 2 % 2;
      const int channel = warp * 16 + ptx::lane_index() / 4 + 8 * half;
      const int row = ptx::lane_index() % 4 * 2 + i % 2;
      const int place = channel / kRowChannels * kSheetBytes + row * kRowBytes +
                        channel % kRowChannels * sizeof(Element);
      return Site{tile.panel, share.existing_channel(half), buffer + swizzled(place, kRowBytes),
                  true, i / 4 * 8 * kRowBytes};
    };
    if constexpr (kSums) {
      const OutputBits<Config, kPositions> outputs(args, tile, share, pass * kPositions);
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        typename Config::Post::template Fetched<1> fetched;
        args.sink.post.fetch(site(i), fetched);
        const auto results = args.sink.post.results(values[i][0], fetched, 0);
        values[i][0] = results.value[0];
        add_term(results, outputs.is_output(i), totals.sums[i / 2 % 2], totals.products[i / 2 % 2]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        args.sink.post.apply(site(i), values[i]);
      }
    }
    if constexpr (sizeof(Element) == 2) {
      store_pairs(values, buffer);
    } else {
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        shared_at<Element>(site(i).inner + site(i).ahead) = values[i][0];
      }
    }
  }

  // Eight sums at a time: both halves of the warp's channels, at 16 positions.
  DEVICE void store_pairs(const float (&values)[kValues][1], int buffer) const {
    const int lane = ptx::lane_index();
    const int place = (lane / 16 * 8 + lane % 8) * kRowBytes + (2 * warp + lane / 8 % 2) * 16;
    const unsigned address = ptx::shared_address(buffer + swizzled(place, kRowBytes));
#pragma unroll
    for (int first = 0; first < kValues; first += 8) {
      Chunk pairs;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pairs.word[i] = pair_of(Element(), values[first + 2 * i][0], values[first + 2 * i + 1][0]);
      }
      ptx::store_transposed_matrices(address + 2 * first * kRowBytes, pairs);
    }
  }

  DEVICE void post_totals(const Tile& tile, const WarpShare& share, Totals& totals) const {
    const Partials& partials = args.sink.partials;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      sum_pair<4>(totals.sums[half], totals.products[half]);
      if (ptx::lane_index() % 4 == 0 && share.channel(half) < share.channel_end) {
        partials.sum(tile.panel, share.part, share.channel(half), 0) = totals.sums[half];
        partials.sum(tile.panel, share.part, share.channel(half), 1) = totals.products[half];
      }
    }
  }

  // The engine cannot leave out junk positions, and would need a map for each phase. The threads
  // store such passes.
  DEVICE void send(const Tile& tile, const WarpShare& share, int pass, int buffer) const {
    const int positions = lesser(kPositions, width_of(args) - pass * kPositions);
    const Outputs<Config> outputs(args, tile, share.first_position + pass * kPositions, positions);
    if (kHasPhases<Config> || outputs.size() < kPositions) {
      store_by_threads(outputs, share, buffer);
    } else if (is_storer()) {
      Pixel pixel = first_pixel(tile, share, pass);
#pragma unroll
      for (int sheet = 0; sheet < kSheets; ++sheet, pixel.channel += kRowChannels) {
        ptx::store_pixels<Config::kRank>(args.maps.result, pixel,
                                         ptx::shared_address(buffer + sheet * kSheetBytes));
      }
    }
  }

  DEVICE void store_by_threads(const Outputs<Config>& outputs, const WarpShare& share,
                               int buffer) const {
    constexpr int kRowChunks = kRowBytes / sizeof(Chunk);
    constexpr int kRows = kWarpgroup / kRowChunks;
    const int thread = ptx::thread_index() % kWarpgroup;
    const int byte = thread % kRowChunks * sizeof(Chunk);
    Places<kPositions / kRows> places;
#pragma unroll
    for (int p = 0; p < kPositions / kRows; ++p) {
      const int row = outputs.locate(thread / kRowChunks, kRows * p, places, p);
#pragma unroll
      for (int sheet = 0; sheet < kSheets; ++sheet) {
        const int place = sheet * kSheetBytes + swizzled(row * kRowBytes + byte, kRowBytes);
        const Index channel =
            first_channel_of(share) + sheet * kRowChannels + byte / int(sizeof(Element));
        const Site site = {places.sample[p], channel, places.inner[p], true, places.ahead[p]};
        ptx::store_if(places.valid[p] && channel < share.channel_end,
                      Output::address(args.sink.out, site),
                      Chunk(shared_at<Chunk>(buffer + place)));
      }
    }
  }

  DEVICE void request_operands(const Tile& tile, const WarpShare& share, int pass) {
    const unsigned barrier = barrier_of(requested);
    Pixel pixel = first_pixel(tile, share, pass);
    if (ptx::is_elected()) {
      ptx::barrier_expect(barrier, kBufferBytes);
#pragma unroll
      for (int sheet = 0; sheet < kSheets; ++sheet, pixel.channel += kRowChannels) {
#pragma unroll
        for (int operand = 0; operand < kOperands; ++operand) {
          const int place = offset_of(requested) + operand * kOperandBytes + sheet * kSheetBytes;
          ptx::load_pixels<Config::kRank>(ptx::shared_address(place), args.maps.operands[operand],
                                          pixel, pixel_shift(tile.phase.place), barrier);
        }
      }
      ptx::barrier_arrive(barrier);
    }
    requested = after(requested);
  }

  // A map holds all phases of a launch, and the engine takes it in strides.
  DEVICE Pixel first_pixel(const Tile& tile, const WarpShare& share, int pass) const {
    const Coordinates at = coordinates_of(args, tile, share.first_position + pass * kPositions);
    const auto spread = [&](Index output, int axis) {
      return kHasPhases<Config> ? output * Index(args.phases.axes[axis].stride.value) : output;
    };
    const Point point = {spread(at.point.z, 0), spread(at.point.y, 1), spread(at.point.x, 2)};
    return pixel_at(args, at, point, first_channel_of(share));
  }

  // Of the warpgroup.
  DEVICE Index first_channel_of(const WarpShare& share) const {
    return share.first_channel - warp * 16;
  }

  DEVICE bool is_storer() const {
    return warp == 0 && ptx::is_elected();
  }

  DEVICE bool is_requester() const {
    return warp == 1;
  }

  DEVICE int passes() const {
    return (width_of(args) + kPositions - 1) / kPositions;
  }

  DEVICE int after(int buffer) const {
    return buffer + 1 == args.shared.buffers ? 0 : buffer + 1;
  }

  DEVICE int offset_of(int buffer) const {
    return args.shared.epilogue + (2 * buffer + warpgroup) * kBufferBytes;
  }

  DEVICE unsigned barrier_of(int buffer) const {
    return operand_barrier(2 * buffer + warpgroup);
  }

  const Args<Config>& args;
  const int warpgroup;
  const int warp;
  int present = 0;
  int requested = 0;
  unsigned lap = 0;  // Only its parity.
};
