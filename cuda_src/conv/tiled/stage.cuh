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

  // Where a batch of turns starts.
  struct Batch {
    int tile_index;
    int window_index;
    int turn;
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

  // Memory latency is hidden by the size of the batch: all its loads go out before any is used, and
  // before the wait for a free slot. Meanwhile the next batch is located, and asked of L2.
  //
  // Loads for a later round of the loop would gain nothing. The assembler waits for them at once.
  DEVICE void load_tiles() {
    Batch batch = {first_tile(args), 0, 0};
    Tile tile = tile_at(args, batch.tile_index);
    Window window = args.windows.template at<Config>(0, args.geometry);
    Own reading(args, tile, window, first_position);
    Own writing = reading;
    while (batch.tile_index < args.tiling.count) {
      Turn turns[kBatch];
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        load(tile, reading, batch.turn + b, turns[b]);
      }
      if (batch.turn == 0) {
        find_weights(tile, window, batch.window_index);
        // Made anew, the targets of two windows need not take registers at once.
        writing = Settings::kUnbroken ? Own(args, tile, window, first_position) : reading;
      }
      const int first_turn = batch.turn;
      batch = after(batch);
      if (batch.tile_index < args.tiling.count) {
        if (batch.turn == 0) {
          tile = tile_at(args, batch.tile_index);
          window = args.windows.template at<Config>(batch.window_index, args.geometry);
          reading = Own(args, tile, window, first_position);
        }
#ifndef NOPREFETCH
        prefetch(tile, reading, batch.turn);
#endif
      }
      write_batch(writing, first_turn, turns);
    }
  }

 private:
  DEVICE Batch after(const Batch& batch) const {
    if (batch.turn + kBatch < turns_per_window()) {
      return {batch.tile_index, batch.window_index, batch.turn + kBatch};
    }
    if (batch.window_index + 1 < args.windows.count) {
      return {batch.tile_index, batch.window_index + 1, 0};
    }
    return {batch.tile_index + ptx::block_count(), 0, 0};
  }

  DEVICE void write_batch(const Own& own, int first_turn, const Turn (&turns)[kBatch]) {
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const int turn = first_turn + b;
      if (b > 0 && turn >= turns_per_window()) {
        break;
      }
      if (turn % kTurnsPerSlab == 0) {
        ring.wait_until_empty();
        request_weights();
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

  // Each lane asks for one of the batch's channels, at its own positions.
  DEVICE void prefetch(const Tile& tile, const Own& own, int first_turn) const {
    if (Settings::kChannelsLast) {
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

  DEVICE void find_weights(const Tile& tile, const Window& window, int index) {
    const int slab = own_slabs(args).first;
    weights = weights_of(args, tile.channel_tile) +
              Steps::slab_start(args.windows, args.geometry, window, index, slab);
    weight_bytes = Steps::count(window) * Steps::kBytes;
  }

  DEVICE void request_weights() {
    if constexpr (!Config::kResidentWeights) {
      const unsigned target = ptx::shared_address(ring.offset() + slab_bytes(args));
      Config::Core::request_weights(target, weights, weight_bytes, filled_barrier(ring.slot));
      weights += Steps::kTight ? weight_bytes : args.windows.slab_bytes;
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
  const char* weights = nullptr;
  int weight_bytes = 0;
  int way;
  int first_position;
};
