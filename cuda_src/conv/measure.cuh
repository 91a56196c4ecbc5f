// The first steps of `post` and the norm after them, on the sums as the tensor cores leave them.
//
// In place, an activation has registers to spare for working on many values at once, and each
// thread holds only two channels, so their moments take almost no shuffles.
#pragma once

#include "common/mailbox.cuh"
#include "conv/multiply.cuh"

// The 16 channels at kWidth positions that one multiplying warp computes.
struct WarpShare {
  Index first_channel;
  Index channel_end;
  int first_position;  // Within the tile.
  Index part;          // Within the panel.

  // `half` is 0 or 1: which of a thread's two channels.
  DEVICE Index channel(int half) const {
    return first_channel + ptx::lane_index() / 4 + 8 * half;
  }

  DEVICE Index existing_channel(int half) const {
    return lesser(channel(half), channel_end - 1);
  }
};

template <class Config>
DEVICE WarpShare share_of(const Args<Config>& args, const Tile& tile, const Seat& seat) {
  const Index group_start = tile.group * args.geometry.out_channels;
  const int in_tile = seat.channel_block * kBlockChannels + ptx::warp_index() % 4 * 16;
  return {group_start + tile.channel + in_tile, group_start + args.geometry.out_channels,
          seat.position_block * Config::kWidth,
          Index(tile.part) * Config::kPositionBlocks + seat.position_block};
}

template <class Config>
DEVICE void apply_early_steps(const Args<Config>& args, const Tile& tile, const WarpShare& share,
                              Sums<Config>& sums) {
#pragma unroll
  for (int i = 0; i < Config::kWidth / 2; ++i) {
    float run[1] = {sums[i]};
    args.early.apply({tile.panel, share.existing_channel(i / 2 % 2), 0}, run);
    sums[i] = run[0];
  }
}

// Which of a thread's positions are outputs and not junk.
template <class Config>
DEVICE void find_outputs(const Args<Config>& args, const Tile& tile, const WarpShare& share,
                         bool (&valid)[Config::kWidth / 4]) {
  const Geometry& geometry = args.geometry;
  const Index columns =
      lesser(Index(args.tiling.strip_width.value), geometry.width.output_size - tile.column);
#pragma unroll
  for (int word = 0; word < Config::kWidth / 32; ++word) {
    const Coordinates at =
        coordinates_of(args, tile, share.first_position + 32 * word + ptx::lane_index());
    const bool is_output =
        at.in_panel && at.point.x < columns && at.point.y < geometry.height.output_size;
    const unsigned outputs = ptx::lanes_where(is_output) >> ptx::lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      valid[8 * word + i] = outputs >> (i / 2 * 8 + i % 2) & 1;
    }
  }
}

// Leaves the moments of the warp's channels in the partials.
template <class Config>
DEVICE void measure_sums(const Args<Config>& args, const Tile& tile, const WarpShare& share,
                         const Sums<Config>& sums) {
  constexpr int kCount = Config::kWidth / 4;
  using Stored = typename Config::Output::Element;
  bool valid[kCount];
  find_outputs(args, tile, share, valid);
  float values[2][1][kCount];
#pragma unroll
  for (int i = 0; i < 2 * kCount; ++i) {
    // A second pass will read the values as they were stored.
    values[i / 2 % 2][0][i / 4 * 2 + i % 2] =
        Config::kNormalizes ? sums[i] : to_real(from_real<Stored>(sums[i]));
  }
  // Moments are measured from the first value, so junk there gives way to an output.
  if (!valid[0]) {
#pragma unroll
    for (int i = 2; i < 2 * kCount; ++i) {
      values[i % 2][0][0] = valid[i / 2] ? values[i % 2][0][i / 2] : values[i % 2][0][0];
    }
  }
  const Moments first = LaneGroup<1>::moments(values[0], valid);
  const Moments second = LaneGroup<1>::moments(values[1], valid);
  const Moments moments[2] = {merge_lanes<4>(first), merge_lanes<4>(second)};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (ptx::lane_index() % 4 == 0 && share.channel(half) < share.channel_end) {
      post_moments(&args.sink.partials.at(tile.panel, share.part, share.channel(half)),
                   moments[half]);
    }
  }
}

// Normalises without a second pass, where a whole sample fits in the sums of the running grid.
//
// Each channel's parts are merged by one of the warps that hold the channel, and the total is
// posted as one more part. Every warp then merges the totals of the groups that its channels belong
// to.
template <class Config>
DEVICE void normalize_sums(const Args<Config>& args, const Tile& tile, const WarpShare& share,
                           Sums<Config>& sums) {
  const Partials& partials = args.sink.partials;
  const HeldNorm& norm = args.norm;
  const int parts = partials.panel_parts - 1;
  const Index end = lesser(share.first_channel + 16, share.channel_end);
  for (Index channel = share.first_channel + share.part; channel < end; channel += parts) {
    const Moments total =
        collect_moments<32, 9>(&partials.at(tile.panel, 0, channel), partials.channels, parts);
    if (ptx::lane_index() == 0) {
      post_moments(&partials.at(tile.panel, parts, channel), total);
    }
  }

  // Of the four lanes that share two channels, two look after each.
  const Site site = {0, share.existing_channel(ptx::lane_index() / 2 % 2), 0};
  const float weight = Config::NormWeight::load_one(norm.weight, site);
  const float bias = Config::NormBias::load_one(norm.bias, site);
  const Index group_start = site.channel - norm.group_channels.split(site.channel).remainder;
  const Moments group = collect_moments<2, 4>(&partials.at(tile.panel, parts, group_start), 1,
                                              norm.group_channels.value);
  const Coefficients own = coefficients_of(group, norm.eps, weight, bias);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int lane = ptx::lane_index() / 4 * 4 + 2 * half;
    const Coefficients coefficients = {ptx::shuffle(own.mean, lane), ptx::shuffle(own.scale, lane),
                                       ptx::shuffle(own.shift, lane)};
#pragma unroll
    for (int i = 0; i < Config::kWidth / 4; ++i) {
      float& sum = sums[i / 2 * 4 + 2 * half + i % 2];
      sum = coefficients.normalize(sum);
    }
  }
}
