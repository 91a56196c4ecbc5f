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
  static constexpr int kTurnsPerSlab = Config::kSlabChunks / kWays;
  static constexpr int kRun = Config::kInputRun;
  static constexpr int kRuns = Operands::kChannels / kRun;

  // One thread's part of one turn: a chunk at each of its positions, as it is in memory.
  using Raw = Bits<kRun * sizeof(Input)>[kOwn][kRuns];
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
    ring.team = (ring.team + 1) % Config::kTeams;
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
      const bool wanted = place.inside && at.in_panel && position < args.tiling.staged_positions;
      const Index sample_offset = Config::kSpansSamples ? at.sample * args.x.sample_stride : 0;
      offsets[p] = wanted ? sample_offset + place.offset : 0;
      wanted_positions |= unsigned(wanted) << p;
      samples[p] = lesser(at.sample, geometry.samples - 1);
      inners[p] = place.inner;
    }
  }

  // Memory latency is hidden by the size of the batch: all its loads go out before any is used, and
  // before the wait for a free slot.
  DEVICE void stage_batch(const Tile& tile, const Window& window, int first_turn) {
    Raw raw[Config::kStageBatch];
#pragma unroll
    for (int b = 0; b < Config::kStageBatch; ++b) {
      load(tile, first_channel(first_turn + b), raw[b]);
    }
#pragma unroll
    for (int b = 0; b < Config::kStageBatch; ++b) {
      const int turn = first_turn + b;
      if (b > 0 && turn >= args.windows.slabs * kTurnsPerSlab) {
        break;
      }
      Values values;
      prepare(tile, first_channel(turn), raw[b], values);
      if (turn % kTurnsPerSlab == 0) {
        ring.wait_until_empty();
        request_weights(window);
      }
      write(turn % kTurnsPerSlab * kWays + way, values);
      if (turn % kTurnsPerSlab == kTurnsPerSlab - 1) {
        Config::Core::finish_staging();
        ring.publish();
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
  // condition on every load.
  DEVICE void load(const Tile& tile, Index first, Raw& raw) const {
    const Input* x = static_cast<const Input*>(args.x.data);
#pragma unroll
    for (int r = 0; r < kRuns; ++r) {
      const Index line = tile.panel * args.x.sample_stride +
                         existing_channel(tile, first + r * kRun) * args.x.channel_stride;
#pragma unroll
      for (int p = 0; p < kOwn; ++p) {
        raw[p][r] = ptx::load_stream<kRun * sizeof(Input)>(x + (line + offsets[p]));
      }
    }
  }

  // They become zero here, after `pre`.
  DEVICE void prepare(const Tile& tile, Index first, const Raw& raw, Values& values) const {
#pragma unroll
    for (int r = 0; r < kRuns; ++r) {
      const Index channel = first + r * kRun;
      const unsigned channel_mask = (int(channel) - int(args.geometry.in_channels)) >> 31;
#pragma unroll
      for (int p = 0; p < kOwn; ++p) {
        float run[kRun];
        unpack<Input>(raw[p][r], run);
        args.pre.apply({samples[p], existing_channel(tile, channel), inners[p]}, run);
        const unsigned position_mask = int(wanted_positions << (31 - p)) >> 31;
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          values[p][r * kRun + i] =
              bit_cast<float>(bit_cast<unsigned>(run[i]) & position_mask & channel_mask);
        }
      }
    }
  }

  DEVICE void write(int chunk, const Values& values) const {
    const int first = ring.offset() + chunk * Slab::kChunkBytes + first_position * sizeof(Chunk);
#pragma unroll
    for (int p = 0; p < kOwn; ++p) {
      Chunk planes[Operands::kPlanes];
      Operands::template encode<Side::kInput>(values[p], planes);
#pragma unroll
      for (int plane = 0; plane < Operands::kPlanes; ++plane) {
        shared_at<Chunk>(first + plane * Slab::kPlaneBytes + p * kWayThreads * sizeof(Chunk)) =
            planes[plane];
      }
    }
  }

  DEVICE void request_weights(const Window& window) {
    if constexpr (!Config::kResidentWeights) {
      const int bytes = StepLayout<Config>::count(window) * StepLayout<Config>::kBytes;
      const unsigned target = ptx::shared_address(ring.offset() + Slab::kBytes);
      Config::Core::request_weights(target, weights, bytes, ring.barrier());
      weights += args.windows.slab_bytes;
    }
  }

  const Args<Config>& args;
  RingWriter ring;
  const char* weights;
  int way;
  int first_position;
  unsigned wanted_positions;  // A bit for each.
  Index offsets[kOwn];
  Index samples[kOwn];
  Index inners[kOwn];
};
