// The loader for any x on any card: a warpgroup reads it, applies `pre` and the padding, rounds,
// and fills the ring. A slab is [limb][chunk][position].
//
// The threads form kWays ways. In each turn every way stages one chunk.
#pragma once

#include "conv/tiled/ring.cuh"
#include "conv/tiled/sources.cuh"

template <class Config>
class Stager {
  using Operands = typename Config::Operands;
  using Input = typename Config::Input;
  using Settings = typename Config::LoaderSettings;
  using Steps = StepLayout<Config>;
  using Own = Sources<Config>;
  static constexpr int kChunkBytes = Settings::kChunkPitch * sizeof(Chunk);
  static constexpr int kLimbBytes = Config::kSlabChunks * kChunkBytes;
  static constexpr int kWays = Settings::kWays;
  static constexpr int kBatch = Settings::kBatch;
  static constexpr int kTurnsPerSlab = Config::kSlabChunks / kWays;
  static constexpr int kRun = Settings::kRun;
  static constexpr int kRuns = Operands::kChannels / kRun;

  // One thread's part of one turn: a chunk at each of its positions, and the operands of `pre`.
  struct Turn {
    Bits<kRun * sizeof(Input)> raw[Own::kCount][kRuns];
    typename Config::Pre::template Fetched<kRun> fetched[Own::kCount][kRuns];
  };

 public:
  static constexpr int kArrivals = 4;
  static constexpr bool kWritesSlabs = true;
  static constexpr bool kServesPairs = false;
  using InputLayout = ChunkLayout<Settings::kChunkPitch>;
  using WeightLayout = ChunkLayout<kBlockChannels>;

  static DEVICE int slab_bytes(const Args<Config>&) {
    return Operands::kLimbs * kLimbBytes;
  }

  static DEVICE void set_up(const Args<Config>&) {}

  // What stays in shared memory, by the whole block.
  static DEVICE void fill(const Args<Config>& args) {
    if constexpr (Config::kResidentWeights && Config::kPackRounds == 0) {
      constexpr int kRound = Config::kThreads * sizeof(Chunk);
      const char* packed = weights_of(args, tile_at(args, ptx::block_index()).channel_tile);
      const int bytes = args.shared.ring - args.shared.weights;
      for (int at = ptx::thread_index() * sizeof(Chunk); at < bytes; at += kRound) {
        ptx::copy_16_bytes_async(ptx::shared_address(args.shared.weights + at), packed + at);
      }
      ptx::wait_for_own_copies();
    }
    if (Steps::kPairsTaps && ptx::thread_index() < Config::kWidth) {
      shared_at<Chunk>(args.shared.zeros + ptx::thread_index() * sizeof(Chunk)) = {};
    }
  }

  static DEVICE bool takes_part() {
    return true;
  }

  DEVICE explicit Stager(const Args<Config>& args) : args(args), ring{args.shared} {
    // Neighbouring lanes read neighbouring memory.
    const int thread = ptx::thread_index();
    way = Settings::kChannelsLast ? thread % kWays : ptx::warp_index() * 32 / Own::kSpacing;
    first_position = Settings::kChannelsLast ? thread / kWays : thread % Own::kSpacing;
  }

  DEVICE void load_tile(const Tile& tile) {
    weights = weights_of(args, tile.channel_tile);
    const Point taps = tile.phase.taps;
    for (int index = 0; index < args.windows.template count_for<Config>(args.geometry, taps);
         ++index) {
      const Window window = args.windows.template at<Config>(index, args.geometry, taps);
      const Own own(args, tile, window, first_position);
      if constexpr (Config::kSplits) {
        weights = weights_of(args, tile.channel_tile) +
                  Steps::slab_start(args.windows, taps, window, index, own_slabs(args).first);
      }
      for (int turn = 0; turn < turns_per_window(); turn += kBatch) {
        stage_batch(tile, window, own, turn);
      }
    }
  }

 private:
  // Memory latency is hidden by the size of the batch: all its loads go out before any is used, and
  // before the wait for a free slot. Loads for a later batch would gain nothing, since the
  // assembler waits for them at the top of the loop.
  DEVICE void stage_batch(const Tile& tile, const Window& window, const Own& own, int first_turn) {
    Turn turns[kBatch];
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      load(tile, own, first_turn + b, turns[b]);
    }
    prefetch(tile, own, first_turn + kBatch);
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const int turn = first_turn + b;
      if (b > 0 && turn >= turns_per_window()) {
        break;
      }
      if (turn % kTurnsPerSlab == 0) {
        ring.wait_until_empty();
        request_weights(window);
      }
      write(own, turn, turns[b]);
      if (turn % kTurnsPerSlab == kTurnsPerSlab - 1) {
        Config::Core::finish_staging();
        arrive_as_warp(filled_barrier(ring.slot));
        ring.advance();
      }
    }
  }

  // Where every chunk is whole, its channels are a constant step apart, which saves most of the
  // arithmetic on their addresses.
  DEVICE void load(const Tile& tile, const Own& own, int turn, Turn& loaded) const {
#pragma unroll
    for (int r = 0; r < kRuns; ++r) {
      const int step = Settings::kWholeSlabs ? r * kRun : 0;
      const Index channel = existing_channel(tile, first_channel(turn) + (r * kRun - step),
                                             Settings::kWholeSlabs ? Operands::kChannels : kRun);
#pragma unroll
      for (int p = 0; p < Own::kCount; ++p) {
        const Input* source = address(tile, own, channel, p) + step * args.x.channel_stride;
        loaded.raw[p][r] = ptx::load_stream<kRun * sizeof(Input)>(source);
        args.pre.fetch(own.site(channel + step, p), loaded.fetched[p][r]);
      }
    }
  }

  // Asks L2 for the next batch. Each lane asks for one of its channels, at its own positions.
  DEVICE void prefetch(const Tile& tile, const Own& own, int first_turn) const {
    if (Settings::kChannelsLast || first_turn >= turns_per_window()) {
      return;
    }
    const int index = ptx::lane_index() % (kBatch * Operands::kChannels);
    const Index channel =
        first_channel(first_turn + index / Operands::kChannels) + index % Operands::kChannels;
#pragma unroll
    for (int p = 0; p < Own::kCount; ++p) {
      ptx::prefetch_to_l2(address(tile, own, existing_channel(tile, channel), p));
    }
  }

  // Padding, and channels that do not exist, become zero after `pre`.
  DEVICE void write(const Own& own, int turn, const Turn& loaded) const {
    const int chunk = ring.offset() + (turn % kTurnsPerSlab * kWays + way) * kChunkBytes;
    const auto put = [&](int target, const Chunk(&limbs)[Operands::kLimbs]) {
#pragma unroll
      for (int limb = 0; limb < Operands::kLimbs; ++limb) {
        shared_at<Chunk>(chunk + limb * kLimbBytes + target) = limbs[limb];
      }
    };
#pragma unroll
    for (int p = 0; p < Own::kCount; ++p) {
      float values[Operands::kChannels];
#pragma unroll
      for (int r = 0; r < kRuns; ++r) {
        float run[kRun];
        unpack<Input>(loaded.raw[p][r], run);
        args.pre.finish(loaded.fetched[p][r], run);
        const bool exists =
            Settings::kWholeSlabs || first_channel(turn) + r * kRun < args.geometry.in_channels;
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          values[r * kRun + i] = exists ? run[i] : 0;
        }
      }
      Chunk limbs[Operands::kLimbs];
      Operands::template encode<Side::kInput>(values, limbs);
      put(own.target(p), limbs);
    }
    own.for_padding([&](int target) { put(target, {}); });
  }

  DEVICE void request_weights(const Window& window) {
    if constexpr (!Config::kResidentWeights) {
      const int bytes = Steps::count(window) * Steps::kBytes;
      const unsigned target = ptx::shared_address(ring.offset() + slab_bytes(args));
      Config::Core::request_weights(target, weights, bytes, filled_barrier(ring.slot));
      weights += Steps::kTight ? bytes : args.windows.slab_bytes;
    }
  }

  DEVICE int turns_per_window() const {
    return own_slabs(args).count * kTurnsPerSlab;
  }

  DEVICE Index first_channel(int turn) const {
    const int chunk = own_slabs(args).first * Config::kSlabChunks + turn * kWays + way;
    return Index(chunk) * Operands::kChannels;
  }

  // The first of `count` channels that exist.
  DEVICE Index existing_channel(const Tile& tile, Index channel, int count = kRun) const {
    const Index channels = args.geometry.in_channels;
    return tile.group * channels + lesser(channel, channels - count);
  }

  DEVICE const Input* address(const Tile& tile, const Own& own, Index channel, int p) const {
    const Index line = tile.panel * args.x.sample_stride + channel * args.x.channel_stride;
    return static_cast<const Input*>(args.x.data) + (line + own.offset(p)) + own.ahead(p);
  }

  const Args<Config>& args;
  RingCursor ring;
  const char* weights;
  int way;
  int first_position;
};
