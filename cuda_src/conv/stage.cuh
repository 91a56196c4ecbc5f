// The staging warpgroup: reads x, applies `pre` and the padding, rounds, and fills the ring.
//
// The threads form kStageWays ways that take a slab's chunks in turn. Within a way each thread owns
// kStagePositions positions, which it locates once for each window and then reads for every
// channel.
#pragma once

#include "conv/ring.cuh"

template <class Config>
class Stager {
  using Operands = typename Config::Operands;
  using Input = typename Config::Input;
  using Slab = SlabLayout<Config>;
  static constexpr int kWays = Config::kStageWays;
  static constexpr int kWayThreads = kWarpgroup / kWays;
  static constexpr int kOwn = Config::kStagePositions;
  static constexpr unsigned kAllPositions = (1u << kOwn) - 1;
  static constexpr int kTurnsPerSlab = Config::kSlabChunks / kWays;
  static constexpr int kRun = Config::kInputRun;
  static constexpr int kRuns = Operands::kChannels / kRun;

  // One thread's part of one turn: a chunk at each of its positions, and the operands of `pre`.
  struct Turn {
    Bits<kRun * sizeof(Input)> raw[kOwn][kRuns];
    typename Config::Pre::template Fetched<kRun> fetched[kOwn][kRuns];
  };
  using Values = float[kOwn][Operands::kChannels];

 public:
  DEVICE explicit Stager(const Args<Config>& args) : args(args), ring{args.shared} {
    // Neighbouring lanes read neighbouring memory.
    const int thread = ptx::thread_index();
    way = Config::kInputChannelsLast ? thread % kWays : ptx::warp_index() * 32 / kWayThreads;
    first_position = Config::kInputChannelsLast ? thread / kWays : thread % kWayThreads;
  }

  DEVICE void stage_tile(const Tile& tile) {
    weights = weights_of(args, tile.channel_tile);
    for (int index = 0; index < args.windows.count; ++index) {
      const Window window = args.windows.at(index, args.geometry);
      locate_positions(tile, window);
      for (int turn = 0; turn < args.windows.slabs * kTurnsPerSlab; turn += Config::kStageBatch) {
        stage_batch(tile, window, turn);
      }
    }
  }

 private:
  DEVICE void locate_positions(const Tile& tile, const Window& window) {
    const Geometry& geometry = args.geometry;
    const auto reach = [](const Axis& axis, Index staged, Index tap) {
      return staged * axis.stride + (tap * axis.dilation - axis.padding);
    };
    wanted_positions = 0;
#pragma unroll
    for (int p = 0; p < kOwn; ++p) {
      const int position = first_position + p * kWayThreads;
      const Coordinates at = coordinates_of(args, tile, position);
      const InputPlace place = locate_input<Config>(
          geometry, {reach(geometry.depth, at.point.z, window.first_tap.z),
                     reach(geometry.height, at.point.y, window.first_tap.y),
                     reach(geometry.width, tile.column + at.point.x, window.first_tap.x)});
      const bool wanted = place.inside && at.in_panel &&
                          (Config::kUnbrokenInput || position < args.tiling.staged_positions);
      const Index sample_offset = Config::kSpansSamples ? at.sample * args.x.sample_stride : 0;
      offsets[p] = wanted ? sample_offset + place.offset : 0;
      wanted_positions |= unsigned(wanted) << p;
      samples[p] = lesser(at.sample, geometry.samples - 1);
      inners[p] = place.inner;
    }
    if constexpr (Config::kUnbrokenInput) {
      // Rows follow each other, and every change of plane is the same jump, so the ends tell.
      const bool evenly = offsets[kOwn - 1] - offsets[0] == (kOwn - 1) * kWayThreads;
      unbroken = ptx::lanes_where(!evenly || wanted_positions != kAllPositions) == 0;
    }
  }

  // Memory latency is hidden by the size of the batch: all its loads go out before any is used, and
  // before the wait for a free slot.
  DEVICE void stage_batch(const Tile& tile, const Window& window, int first_turn) {
    Turn turns[Config::kStageBatch];
    if (unbroken) {
      load<true>(tile, first_turn, turns);
    } else {
      load<false>(tile, first_turn, turns);
    }
#pragma unroll
    for (int b = 0; b < Config::kStageBatch; ++b) {
      fetch_operands(tile, first_channel(first_turn + b), turns[b]);
    }
    prefetch(tile, first_turn + Config::kStageBatch);
#pragma unroll
    for (int b = 0; b < Config::kStageBatch; ++b) {
      const int turn = first_turn + b;
      if (b > 0 && turn >= args.windows.slabs * kTurnsPerSlab) {
        break;
      }
      if (turn % kTurnsPerSlab == 0) {
        ring.wait_until_empty();
        request_weights(window);
      }
      Values values;
      prepare(first_channel(turn), turns[b], values);
      write(turn % kTurnsPerSlab * kWays + way, values);
      if (turn % kTurnsPerSlab == kTurnsPerSlab - 1) {
        Config::Core::finish_staging();
        arrive_as_warp(filled_barrier(ring.slot));
        ring.advance();
      }
    }
  }

  DEVICE Index first_channel(int turn) const {
    return Index(turn * kWays + way) * Operands::kChannels;
  }

  DEVICE Index existing_channel(const Tile& tile, Index channel) const {
    const Index channels = args.geometry.in_channels;
    return tile.group * channels + lesser(channel, channels - kRun);
  }

  // Padding, and channels that do not exist, read some element that does. That is cheaper than a
  // condition on every load. In an unbroken range a channel's loads share one address register.
  template <bool kUnbroken>
  DEVICE void load(const Tile& tile, int first_turn, Turn (&turns)[Config::kStageBatch]) const {
    const Input* x = static_cast<const Input*>(args.x.data);
#pragma unroll
    for (int i = 0; i < Config::kStageBatch * kRuns; ++i) {
      const Index channel =
          existing_channel(tile, first_channel(first_turn + i / kRuns) + i % kRuns * kRun);
      const Index line = tile.panel * args.x.sample_stride + channel * args.x.channel_stride;
#pragma unroll
      for (int p = 0; p < kOwn; ++p) {
        const Input* source =
            kUnbroken ? x + (line + offsets[0]) + p * kWayThreads : x + (line + offsets[p]);
        turns[i / kRuns].raw[p][i % kRuns] = ptx::load_stream<kRun * sizeof(Input)>(source);
      }
    }
  }

  // Asks L2 for the next batch. Each lane asks for one of its channels, at its own positions.
  DEVICE void prefetch(const Tile& tile, int first_turn) const {
    if (Config::kInputChannelsLast || first_turn >= args.windows.slabs * kTurnsPerSlab) {
      return;
    }
    const int own = ptx::lane_index() % (Config::kStageBatch * Operands::kChannels);
    const Index channel =
        first_channel(first_turn + own / Operands::kChannels) + own % Operands::kChannels;
    const Index line =
        tile.panel * args.x.sample_stride + existing_channel(tile, channel) * args.x.channel_stride;
#pragma unroll
    for (int p = 0; p < kOwn; ++p) {
      ptx::prefetch_to_l2(static_cast<const Input*>(args.x.data) + (line + offsets[p]));
    }
  }

  DEVICE void fetch_operands(const Tile& tile, Index first, Turn& turn) const {
#pragma unroll
    for (int r = 0; r < kRuns; ++r) {
#pragma unroll
      for (int p = 0; p < kOwn; ++p) {
        args.pre.fetch({samples[p], existing_channel(tile, first + r * kRun), inners[p]},
                       turn.fetched[p][r]);
      }
    }
  }

  DEVICE void prepare(Index first, const Turn& turn, Values& values) const {
#pragma unroll
    for (int r = 0; r < kRuns; ++r) {
#pragma unroll
      for (int p = 0; p < kOwn; ++p) {
        float run[kRun];
        unpack<Input>(turn.raw[p][r], run);
        args.pre.finish(turn.fetched[p][r], run);
        const bool exists = Config::kWholeSlabs || first + r * kRun < args.geometry.in_channels;
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          values[p][r * kRun + i] = exists ? run[i] : 0;
        }
      }
    }
  }

  // Padding is overwritten with zeros, so it is zero after `pre`.
  DEVICE void write(int chunk, const Values& values) const {
    const int first = ring.offset() + chunk * Slab::kChunkBytes + first_position * sizeof(Chunk);
    const auto put = [&](int p, const Chunk(&planes)[Operands::kPlanes]) {
#pragma unroll
      for (int plane = 0; plane < Operands::kPlanes; ++plane) {
        shared_at<Chunk>(first + plane * Slab::kPlaneBytes + p * kWayThreads * sizeof(Chunk)) =
            planes[plane];
      }
    };
#pragma unroll
    for (int p = 0; p < kOwn; ++p) {
      Chunk planes[Operands::kPlanes];
      Operands::template encode<Side::kInput>(values[p], planes);
      put(p, planes);
    }
    if (!unbroken) {
#pragma unroll
      for (int p = 0; p < kOwn; ++p) {
        if (!(wanted_positions >> p & 1)) {
          put(p, {});
        }
      }
    }
  }

  DEVICE void request_weights(const Window& window) {
    if constexpr (!Config::kResidentWeights) {
      const int bytes = StepLayout<Config>::count(window) * StepLayout<Config>::kBytes;
      const unsigned target = ptx::shared_address(ring.offset() + Slab::kBytes);
      Config::Core::request_weights(target, weights, bytes, filled_barrier(ring.slot));
      weights += args.windows.slab_bytes;
    }
  }

  const Args<Config>& args;
  RingCursor ring;
  const char* weights;
  int way;
  int first_position;
  unsigned wanted_positions;  // A bit for each.
  bool unbroken = false;      // Whether the warp's positions follow each other in x.
  Index offsets[kOwn];
  Index samples[kOwn];
  Index inners[kOwn];
};
