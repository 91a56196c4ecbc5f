// The epilogue that stores only the total of each window of a pool.
//
// Windows start every kPeriod positions, since the row pitch is a multiple of that. A warpgroup has
// those that start in its first `step` positions, and the rest of its tile holds their ends. Where
// windows have several rows, the step is a whole number of such bands of rows.
#pragma once

#include "conv/tiled/store.cuh"

template <class Config>
class PoolEpilogue : public PlainEpilogue<Config> {
  using Pool = typename Config::ShrinkSettings;
  using Settings = typename Config::EpilogueSettings;
  static constexpr int kBundle = Config::kBundle;
  static constexpr int kPeriod = Pool::kStride / kBundle;
  static constexpr int kTaps = Pool::kRows * Pool::kColumns;
  // Where a tile has few windows, the lanes also divide a pass's channels.
  static constexpr int kChannels = Settings::kLaneChannels;
  static constexpr int kLanes = 32 * kChannels * kBundle / FourChannels<Config>::kCount;
  static constexpr int kSlots = (Config::kWidth / (kPeriod * Pool::kRows) + kLanes - 1) / kLanes;

  // One of a lane's windows.
  struct Slot {
    int position;
    Index sample;
    Point window;
    bool wanted;
  };

 public:
  using PlainEpilogue<Config>::PlainEpilogue;

  DEVICE void store(const Tile& tile, const WarpShare& share, const Sums<Config>& sums) const {
    const Args<Config>& args = this->args;
    const int buffer = buffer_of_warp(args);
    const FourChannels<Config> turner(&shared_at<float>(buffer));
    const int own_channel = ptx::lane_index() / kLanes * kChannels;
    const Index channel_end = share.channel_end / kBundle;
    Slot slots[kSlots];
    Places<kSlots * kTaps> places;
#pragma unroll
    for (int s = 0; s < kSlots; ++s) {
      slots[s] = locate(tile, share, s, places);
    }
#pragma unroll 1
    for (int pass = 0; pass < 16 / turner.kCount; ++pass) {
      const Index first = share.first_channel + pass * turner.kCount;
      if (first >= share.channel_end) {
        break;
      }
      const Index channel = first / kBundle + own_channel;
      const PatchStore<Config, kChannels, kSlots * kTaps> steps(args.sink, places, channel,
                                                                channel_end);
      turner.turn(sums, pass);
      float patch[kChannels][kSlots * kTaps];
#pragma unroll
      for (int i = 0; i < kChannels * kSlots * kTaps; ++i) {
        const int c = i / (kSlots * kTaps);
        const int place = i % (kSlots * kTaps);
        patch[c][place] = read(buffer, own_channel + c, slots[place / kTaps], place % kTaps);
      }
      steps.template store<false>(patch);
#pragma unroll
      for (int s = 0; s < kSlots; ++s) {
        Real totals[kChannels];
#pragma unroll
        for (int c = 0; c < kChannels; ++c) {
          totals[c] = total_of<Pool::kKind, kTaps>(
              [&](int tap) { return patch[c][s * kTaps + tap]; },
              [&](int tap) { return !Pool::kRagged || places.valid[s * kTaps + tap]; });
        }
        args.shrink.store(args.sink.out, totals, slots[s].sample, channel, channel_end,
                          slots[s].window, slots[s].wanted);
      }
    }
  }

 private:
  // Also fills in the places of its taps.
  DEVICE Slot locate(const Tile& tile, const WarpShare& share, int s,
                     Places<kSlots * kTaps>& places) const {
    const Args<Config>& args = this->args;
    const int number = s * kLanes + ptx::lane_index() % kLanes;
    const auto [band, in_band] = Pool::kRows > 1 ? args.tiling.row_pitch.split(number * kPeriod)
                                                 : Split<int>{0, number * kPeriod};
    const int position = band * Pool::kRows * int(args.tiling.row_pitch.value) + in_band;
    const Coordinates at = coordinates_of(args, tile, share.first_position + position);
    const bool wanted = position < step_of(args) && at.in_panel &&
                        at.point.x < Index(args.tiling.strip_width.value);
    const Index sample = lesser(at.sample, args.geometry.samples - 1);
    const Index column = tile.column + at.point.x;
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      const int phases = Pool::kLead + tap % Pool::kColumns;
      const Point point = {at.point.z, at.point.y + tap / Pool::kColumns,
                           column + phases / kBundle};
      const int p = s * kTaps + tap;
      places.sample[p] = sample;
      places.inner[p] = output_inner(args.geometry, point) + phases % kBundle;
      const Index in_row = column * kBundle + tap % Pool::kColumns - Pool::kPadding;
      places.valid[p] = wanted && point.y < args.geometry.height.output_size && in_row >= 0 &&
                        in_row < args.pooling.columns;
    }
    return {wanted ? position : 0,
            sample,
            {at.point.z, at.point.y / Pool::kRows, column / kPeriod},
            wanted};
  }

  DEVICE float read(int buffer, int channel, const Slot& slot, int tap) const {
    const int phases = Pool::kLead + tap % Pool::kColumns;
    const int line = (channel * kBundle + phases % kBundle) * FourChannels<Config>::kPitch;
    const int row = tap / Pool::kColumns * int(this->args.tiling.row_pitch.value);
    return shared_element<kPeriod>(buffer + (line + row + slot.position) * sizeof(float),
                                   phases / kBundle);
  }
};
