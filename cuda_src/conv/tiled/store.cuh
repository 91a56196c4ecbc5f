// The epilogue for any result on any card: each warp stores its own sums.
//
// As the tensor cores leave them, one store instruction would scatter over eight channels, which
// reaches under a third of memory's speed. So the warp turns a quarter of its sums at a time
// through its own buffer in shared memory, into patches whose lanes are neighbours in the output.
#pragma once

#include "conv/tiled/channels.cuh"

template <class Config>
DEVICE int buffer_of_warp(const Args<Config>& args) {
  const int warp = ptx::warp_index() - kWarpgroup / 32;
  return args.shared.epilogue + warp * Config::EpilogueSettings::kTransposeBytes;
}

// A pass takes four channels at all positions. The buffer is [kCount][kPitch].
template <class Config>
class FourChannels {
 public:
  static constexpr int kCount = 4;
  static constexpr int kPitch = Config::kWidth + 8;

  DEVICE explicit FourChannels(float* buffer)
      : own(buffer + ptx::lane_index() / 4 % 4 * kPitch + ptx::lane_index() % 4 * 2) {}

  DEVICE void turn(const Sums<Config>& sums, int pass) const {
    ptx::sync_warp();
    if (ptx::lane_index() / 16 == pass % 2) {
      pass < 2 ? write(sums, 0) : write(sums, 2);
    }
    ptx::sync_warp();
  }

 private:
  DEVICE void write(const Sums<Config>& sums, int first_sum) const {
#pragma unroll
    for (int i = 0; i < Config::kWidth / 8; ++i) {
      const Pack<float, 2> pair = {{sums[4 * i + first_sum], sums[4 * i + first_sum + 1]}};
      if constexpr (Config::kLeastWidth == Config::kWidth) {
        *reinterpret_cast<Bits<8>*>(own + 8 * i) = bit_cast<Bits<8>>(pair);
      } else {
        // Beside products of several widths, pairs make the assembler wait for each product.
        own[8 * i] = pair.element[0];
        own[8 * i + 1] = pair.element[1];
      }
    }
  }

  float* own;
};

template <class Config>
class TileStore {
  using Settings = typename Config::EpilogueSettings;
  static constexpr Scope kScope = kScopeOf<Config>;
  static constexpr int kWidth = Config::kWidth;
  static constexpr int kPasses = 4;
  static constexpr int kChannels = 4;
  static constexpr int kQuarterPitch = 16 + 4;
  static constexpr int kPositions = kWidth / 32;
  using Store = PatchStore<Config, kChannels, kPositions>;
  using Patch = float[kChannels][kPositions];

 public:
  DEVICE TileStore(const Args<Config>& args, const Tile& tile, const WarpShare& share)
      : args(args), tile(tile), share(share), buffer(&shared_at<float>(buffer_of_warp(args))) {}

  DEVICE void store(const Sums<Config>& sums) const {
    if constexpr (Settings::kChannelsLast) {
      store_channels_last(sums);
    } else if constexpr (Config::kBundle > 1 || kScope == kSomeChannels || kScope == kAllChannels) {
      store_bundles(sums);
    } else {
      store_channels_first(sums);
    }
  }

 private:
  DEVICE void store_channels_first(const Sums<Config>& sums) const {
    constexpr int kPitch = FourChannels<Config>::kPitch;
    using Lanes = LaneGroup<32, 1, kChannels>;
    const int lane = ptx::lane_index();
    const Outputs<Config> outputs(args, tile, share.first_position, width_of(args));
    Places<kPositions> places;
    const float* sources[kPositions];
#pragma unroll
    for (int p = 0; p < kPositions; ++p) {
      sources[p] = buffer + outputs.locate(lane, 32 * p, places, p);
    }
    const FourChannels<Config> turner(buffer);
#pragma unroll 1
    for (int pass = 0; pass < kPasses; ++pass) {
      const Index channel = share.first_channel + pass * kChannels;
      if (channel >= share.channel_end) {
        break;
      }
      const Store store(args.sink, places, channel, share.channel_end);
      turner.turn(sums, pass);
      Patch patch;
#pragma unroll
      for (int i = 0; i < kChannels * kPositions; ++i) {
        patch[i % kChannels][i / kChannels] = sources[i / kChannels][i % kChannels * kPitch];
      }
      TermSums<kChannels> terms;
      store.store(patch, &terms);
      if constexpr (Config::kMeasures) {
        record<Lanes>(moments_of_patch<Config, Lanes>(patch, places, outputs.size()), channel);
      }
      if constexpr (Config::kSums) {
        record_sums<32, 1>(terms, channel, 0);
      }
    }
  }

  // All 16 channels at a quarter of the positions. The buffer is [kWidth / 4][kQuarterPitch].
  DEVICE void turn_quarter(const Sums<Config>& sums, int pass) const {
    constexpr int kPassSums = kWidth / 2 / kPasses;
    float* own = buffer + ptx::lane_index() % 4 * 2 * kQuarterPitch + ptx::lane_index() / 4;
    ptx::sync_warp();
#pragma unroll
    for (int known_pass = 0; known_pass < kPasses; ++known_pass) {
      if (pass == known_pass) {
#pragma unroll
        for (int i = 0; i < kPassSums; ++i) {
          own[(i / 4 * 8 + i % 2) * kQuarterPitch + i / 2 % 2 * 8] =
              sums[known_pass * kPassSums + i];
        }
      }
    }
    ptx::sync_warp();
  }

  DEVICE Outputs<Config> quarter(int pass) const {
    const int first = pass * (kWidth / kPasses);
    const int left = Config::kLeastWidth == kWidth ? kWidth : greater(0, width_of(args) - first);
    return {args, tile, share.first_position + first, lesser(kWidth / kPasses, left)};
  }

  // Neighbouring lanes take the phases of one position, which are neighbours in the output. If the
  // warp's channels are not whole bundles, each lane keeps to one of them.
  DEVICE void store_bundles(const Sums<Config>& sums) const {
    constexpr bool kWhole = 16 % Config::kBundle == 0;
    constexpr int kAcross = kWhole ? Config::kBundle : 16;
    constexpr int kRealChannels = 16 / kAcross;
    constexpr int kPlaces = greater(1, kWidth / kPasses * kAcross / 32);
    const int across = ptx::lane_index() % kAcross;
    const auto [channel, own_phase] =
        unbundled<Config>(args.geometry, share.first_channel + (kWhole ? 0 : across));
    const int phase = kWhole ? across : own_phase;
    TermSums<kRealChannels> terms;
#pragma unroll 1
    for (int pass = 0; pass < kPasses; ++pass) {
      const Outputs<Config> outputs = quarter(pass);
      turn_quarter(sums, pass);
      Places<kPlaces> places;
      float patch[kRealChannels][kPlaces];
#pragma unroll
      for (int p = 0; p < kPlaces; ++p) {
        const int position =
            outputs.locate(ptx::lane_index() / kAcross, 32 / kAcross * p, places, p, phase);
        read_position<kAcross>(position, across, patch, p);
      }
      const Index channel_end = share.channel_end / Config::kBundle;
      const PatchStore<Config, kRealChannels, kPlaces> store(args.sink, places, channel,
                                                             channel_end);
      if constexpr (kScope == kAllChannels) {
        rescale_channels<1>(args, patch, channel);
      }
      store.template store<kKeepsResult<Config>>(patch, &terms);
      if constexpr (kScope == kSomeChannels) {
        shrink_channels<Config>(args.sink.out, patch, places, channel, channel_end);
      }
    }
    if constexpr (Config::kSums) {
      record_sums<32 / kAcross, kAcross>(terms, channel, phase);
    }
  }

  DEVICE void store_channels_last(const Sums<Config>& sums) const {
    using Lanes = LaneGroup<8, 4, kChannels>;
    const int lane = ptx::lane_index();
    const auto [channel, phase] =
        unbundled<Config>(args.geometry, share.first_channel + lane % 4 * kChannels);
    Moments moments = {};
    TermSums<kChannels> terms;
#pragma unroll 1
    for (int pass = 0; pass < kPasses; ++pass) {
      const Outputs<Config> outputs = quarter(pass);
      Places<kPositions> places;
      const float* sources[kPositions];
#pragma unroll
      for (int p = 0; p < kPositions; ++p) {
        sources[p] = buffer + outputs.locate(lane / 4, 8 * p, places, p, phase) * kQuarterPitch +
                     lane % 4 * kChannels;
      }
      const Store store(args.sink, places, channel, share.channel_end / Config::kBundle);
      turn_quarter(sums, pass);
      Patch patch;
#pragma unroll
      for (int p = 0; p < kPositions; ++p) {
        float run[kChannels];
        unpack<float>(Chunk(*reinterpret_cast<const Chunk*>(sources[p])), run);
#pragma unroll
        for (int c = 0; c < kChannels; ++c) {
          patch[c][p] = run[c];
        }
      }
      if constexpr (kScope == kAllChannels) {
        rescale_channels<4>(args, patch, channel);
      }
      store.store(patch, &terms);
      if constexpr (Config::kMeasures) {
        moments = merge(moments, moments_of_patch<Config, Lanes>(patch, places, outputs.size()));
      }
    }
    if constexpr (Config::kMeasures) {
      record<Lanes>(moments, channel);
    }
    if constexpr (Config::kSums) {
      record_sums<8, 4>(terms, channel, phase);
    }
  }

  // One phase of a position's channels. Without a bundle they lie together, and are read in chunks.
  template <int kAcross, int kRows, int kPlaces>
  DEVICE void read_position(int position, int phase, float (&patch)[kRows][kPlaces], int p) const {
#pragma unroll
    for (int c = 0; c < kRows; ++c) {
      patch[c][p] = kAcross == 1
                        ? shared_element<4>(
                              buffer_of_warp(args) + position * kQuarterPitch * sizeof(float), c)
                        : buffer[position * kQuarterPitch + c * kAcross + phase];
    }
  }

  template <class Lanes>
  DEVICE void record(const Moments& moments, Index patch_channel) const {
    const Index channel = patch_channel + Lanes::own_set();
    if (Lanes::leads() && channel < share.channel_end) {
      args.sink.partials.at(tile.panel, share.part, channel) = moments;
    }
  }

  // Each phase of a bundle is a part.
  template <int kLanes, int kSpacing, int kCount>
  DEVICE void record_sums(const TermSums<kCount>& terms, Index channel, int phase) const {
    terms.template leave<kLanes, kSpacing>(args.sink.partials, tile.panel,
                                           share.part * Config::kBundle + phase, channel,
                                           share.channel_end / Config::kBundle);
  }

  const Args<Config>& args;
  const Tile& tile;
  const WarpShare& share;
  float* buffer;
};

// Stores nothing, and is what the epilogues without buffers share.
template <class Config>
struct PlainEpilogue {
  static DEVICE void set_up(const Args<Config>&) {}

  DEVICE PlainEpilogue(const Args<Config>& args, int) : args(args) {}

  static DEVICE bool skips(const WarpShare& share) {
    return share.first_channel >= share.channel_end;
  }

  DEVICE void expect(int, const Seat&) const {}

  DEVICE void store(const Tile&, const WarpShare&, const Sums<Config>&) const {}

  DEVICE void end() const {}

  const Args<Config>& args;
};

template <class Config>
struct PatchEpilogue : PlainEpilogue<Config> {
  using PlainEpilogue<Config>::PlainEpilogue;

  DEVICE void store(const Tile& tile, const WarpShare& share, const Sums<Config>& sums) const {
    TileStore<Config>(this->args, tile, share).store(sums);
  }
};
