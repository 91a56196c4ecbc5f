// The epilogue that stores only the total of each window of a pool.
//
// Windows start every kPeriod positions, since the row pitch is a multiple of that. A warpgroup has
// those that start in its first `step` positions, and the rest of its tile holds their ends. Where
// windows have several rows, the step is a whole number of such bands of rows.
#pragma once

#include "conv/tiled/store.cuh"

template <class Config>
class PoolEpilogue : public PlainEpilogue<Config> {
  using PlainEpilogue<Config>::args;
  using Pool = typename Config::ShrinkSettings;
  using Settings = typename Config::EpilogueSettings;
  static constexpr int kBundle = Config::kBundle;
  static constexpr int kPeriod = Pool::kStride / kBundle;
  static constexpr int kTaps = Pool::kRows * Pool::kColumns;
  // Where a tile has few windows, the lanes also divide a pass's channels.
  static constexpr int kChannels = Settings::kLaneChannels;
  static constexpr int kLanes = 32 * kChannels * kBundle / FourChannels<Config>::kCount;
  static constexpr int kSlots = (Config::kWidth / (kPeriod * Pool::kRows) + kLanes - 1) / kLanes;

  static constexpr int kPasses = 16 / FourChannels<Config>::kCount;
  using Totals = Real[kSlots][kChannels];

  // A lane's windows: where each starts in the warp's buffer, its taps, and where it is stored.
  struct Slots {
    int positions[kSlots];
    Places<kSlots * kTaps> taps;
    Site sites[kSlots];
  };

 public:
  using PlainEpilogue<Config>::PlainEpilogue;

  DEVICE void store(const Tile& tile, const WarpShare& share, const Sums<Config>& sums) const {
    Slots slots;
#pragma unroll
    for (int s = 0; s < kSlots; ++s) {
      locate(tile, share, s, slots);
    }
    if constexpr (Settings::kChannelsLast) {
      store_channels_last(share, slots, sums);
    } else {
      store_channels_first(share, slots, sums);
    }
  }

 private:
  DEVICE void store_channels_first(const WarpShare& share, const Slots& slots,
                                   const Sums<Config>& sums) const {
#pragma unroll 1
    for (int pass = 0; pass < kPasses && has_channels(share, pass); ++pass) {
      Totals totals;
      pool(share, slots, sums, pass, totals);
#pragma unroll
      for (int s = 0; s < kSlots; ++s) {
        Site site = slots.sites[s];
        site.channel = channel_of(share, pass);
        args.shrink.store(args.sink.out, totals[s], site, share.channel_end / kBundle);
      }
    }
  }

  // Storing half a sector takes as long as storing three. So the totals of all passes go through
  // the buffer again, as [window][kPitch], and four lanes store a window's channels together.
  DEVICE void store_channels_last(const WarpShare& share, const Slots& slots,
                                  const Sums<Config>& sums) const {
    static_assert(kBundle == 1);
    constexpr int kPitch = 16 + 4;
    const int lane = ptx::lane_index();
    const auto place = [&](int window, int channel) {
      return buffer_of_warp(args) + (window * kPitch + channel) * int(sizeof(Real));
    };
    Totals totals[kPasses] = {};
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (has_channels(share, pass)) {
        pool(share, slots, sums, pass, totals[pass]);
      }
    }
#pragma unroll
    for (int s = 0; s < kSlots; ++s) {
      ptx::sync_warp();
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        Pack<Real, kChannels> run;
#pragma unroll
        for (int c = 0; c < kChannels; ++c) {
          run.element[c] = totals[pass][s][c];
        }
        using Run = Bits<sizeof(run)>;
        shared_at<Run>(place(lane % kLanes, 4 * pass + own_channel())) = bit_cast<Run>(run);
      }
      ptx::sync_warp();
#pragma unroll
      for (int window = lane / 4, round = 0; round < kLanes / 8; window += 8, ++round) {
        Real run[4];
        unpack<Real>(Chunk(shared_at<Chunk>(place(window, lane % 4 * 4))), run);
        const Site& own = slots.sites[s];
        const Site site = {Config::kSpansSamples ? ptx::shuffle(own.sample, window) : own.sample,
                           share.first_channel + lane % 4 * 4, ptx::shuffle(own.inner, window),
                           bool(ptx::lanes_where(own.wanted) >> window & 1)};
        args.shrink.store(args.sink.out, run, site, share.channel_end);
      }
    }
  }

  DEVICE void pool(const WarpShare& share, const Slots& slots, const Sums<Config>& sums, int pass,
                   Totals& totals) const {
    const PatchStore<Config, kChannels, kSlots * kTaps> steps(
        args.sink, slots.taps, channel_of(share, pass), share.channel_end / kBundle);
    FourChannels<Config>(&shared_at<float>(buffer_of_warp(args))).turn(sums, pass);
    float patch[kChannels][kSlots * kTaps];
#pragma unroll
    for (int i = 0; i < kChannels * kSlots * kTaps; ++i) {
      const int c = i / (kSlots * kTaps);
      const int p = i % (kSlots * kTaps);
      patch[c][p] = read(own_channel() + c, slots.positions[p / kTaps], p % kTaps);
    }
    steps.template store<false>(patch);
#pragma unroll
    for (int i = 0; i < kSlots * kChannels; ++i) {
      const int first = i / kChannels * kTaps;
      totals[i / kChannels][i % kChannels] = total_of<Pool::kKind, kTaps>(
          [&](int tap) { return patch[i % kChannels][first + tap]; },
          [&](int tap) { return !Pool::kRagged || slots.taps.valid[first + tap]; });
    }
  }

  static DEVICE bool has_channels(const WarpShare& share, int pass) {
    return share.first_channel + pass * FourChannels<Config>::kCount < share.channel_end;
  }

  // The lane's first within a pass.
  static DEVICE int own_channel() {
    return ptx::lane_index() / kLanes * kChannels;
  }

  static DEVICE Index channel_of(const WarpShare& share, int pass) {
    return (share.first_channel + pass * FourChannels<Config>::kCount) / kBundle + own_channel();
  }

  DEVICE void locate(const Tile& tile, const WarpShare& share, int s, Slots& slots) const {
    Places<kSlots * kTaps>& places = slots.taps;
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
      places.inner[p] = output_inner(args.geometry, point, tile.phase) + phases % kBundle;
      const Index in_row = column * kBundle + tap % Pool::kColumns - Pool::kPadding;
      places.valid[p] = wanted && point.y < tile.phase.outputs.y &&
                        tile.phase.has<Config>({point.z, 0, 0}) && in_row >= 0 &&
                        in_row < args.pooling.columns;
    }
    const Point window = {at.point.z, at.point.y / Pool::kRows, column / kPeriod};
    slots.positions[s] = wanted ? position : 0;
    slots.sites[s] = args.shrink.site_of(sample, 0, window, tile.phase);
    slots.sites[s].wanted &= wanted;
  }

  DEVICE float read(int channel, int position, int tap) const {
    const int phases = Pool::kLead + tap % Pool::kColumns;
    const int line = (channel * kBundle + phases % kBundle) * FourChannels<Config>::kPitch;
    const int row = tap / Pool::kColumns * int(args.tiling.row_pitch.value);
    return shared_element<kPeriod>(buffer_of_warp(args) + (line + row + position) * sizeof(float),
                                   phases / kBundle);
  }
};
